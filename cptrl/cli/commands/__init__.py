"""One module a subcommand, each with a `main(args)`."""
