from .diagnostics.comparison import compare as compare
from .incentives import design_incentives as design_incentives
from .models.lottery_choice import fit_choices as fit_choices
from .models.mdp_choice import fit as fit
from .models.mdp_choice import fit_log as fit_log
from .report.plots import draw_curves as draw_curves
from .result import Fit as Fit
