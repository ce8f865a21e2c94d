"""Choice models, their parameters and likelihoods."""
