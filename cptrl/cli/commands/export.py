"""`cptrl export`: a saved agent as ONNX."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import cptrl
from cptrl.cli.config import parse_options
from cptrl.errors import InputError
from cptrl.storage import run_directory


@dataclass(frozen=True)
class Options:
    """Write one step of a run's policy as one ONNX file, and check it with onnxruntime."""

    run: Positional[Path]
    """A run directory, or a saved agent."""
    out: Path | None = None
    """A new output file. The default is agent.onnx in the run directory, which is overwritten."""


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl export")
    # Imported after parsing, so that --help does not load torch.
    from cptrl.policies.actor_critic import Policy
    from cptrl.policies.distributions import Gaussian
    from cptrl.policies.onnx_export import export_onnx

    run, metadata = options.run, {}
    run_model_path = run / run_directory.ONNX
    output_path = options.out or (run_model_path if run.is_dir() else run.with_suffix(".onnx"))
    if output_path.exists() and output_path != run_model_path:
        raise InputError(f"{output_path} exists. Change --out.")
    policy: object
    if (run / run_directory.TRADER).exists():
        trader = cptrl.trading.Trader.load(run)
        policy, description = trader.policy, trader.get_config()
        metadata = {key: description[key] for key in ("settings", "bar_seconds")}
        trader.policy.uses_action_masks = False  # a market has none, whatever the file's format
        metadata["observation"] = [*trader.features, "target", "exposure"]
    else:
        policy = getattr(cptrl.load(run, device="cpu"), "policy", None)
    if not isinstance(policy, Policy):
        raise InputError(f"{run} has no policy network to export.")
    difference = export_onnx(policy, output_path, metadata)
    print(f"Wrote {output_path}. onnxruntime agrees with torch to within {difference:.1e}.")
    if policy.uses_action_masks is not False and not isinstance(policy.head, Gaussian):
        condition = "" if policy.uses_action_masks else " if its environment has action masks"
        print(f"The model needs the input action_mask{condition}.")
