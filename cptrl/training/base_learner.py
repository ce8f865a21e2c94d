"""What every single agent adds to the training loop: a policy, a preference and an environment."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from cptrl.envs.batched import BatchedEnv, get_capabilities
from cptrl.envs.spaces import describe_space
from cptrl.policies.actor_critic import Policy
from cptrl.policies.inference import Predictor
from cptrl.preference import Preference
from cptrl.storage.agent_file import AgentCheckpoint
from cptrl.storage.preference_file import describe_preference
from cptrl.training.logger import CPT_METRIC_LABELS, TrainingLogger
from cptrl.training.loop import TrainingLoop
from cptrl.utils.seeds import spawn_seeds


class BaseLearner(TrainingLoop):
    """The base class of `CPTPG`, `SPSA` and `QLearning`.

    Args:
        env: The prepared training environment.
        preference: The prepared preference.
        policy: The policy that acts.
        seed: The user's seed.
        settings: The learner's settings dataclass.
        tensorboard_log: The parent directory of its TensorBoard run, if any.
        policy_name: What `cptrl.load` passes as `policy`, or the class name of a user's module.
    """

    algorithm_name: ClassVar[str]
    metric_labels: ClassVar[Mapping[str, str]] = CPT_METRIC_LABELS

    def __init__(
        self,
        env: BatchedEnv,
        preference: Preference,
        policy: Policy,
        seed: int,
        settings: Any,
        tensorboard_log: str | os.PathLike[str] | None,
        policy_name: object,
    ) -> None:
        self.env, self.preference, self.policy = env, preference, policy
        self.seeds = spawn_seeds(seed)
        summary = {
            "horizon": int(policy.horizon),
            "preference": describe_preference(preference),
            "policy": policy_name
            if isinstance(policy_name, str)
            else {"custom": type(policy_name).__name__},
            "seed": int(seed),
        }
        config = {
            "learner": self.algorithm_name,
            "observation_space": describe_space(policy.observation_space),
            "action_space": describe_space(policy.action_space),
            **summary,
            "settings": dataclasses.asdict(settings),
        }
        hyperparameters = summary | dataclasses.asdict(settings)
        logger = TrainingLogger(
            tensorboard_log, self.algorithm_name, hyperparameters, self.metric_labels
        )
        super().__init__(config, policy.device, logger)
        predictor = Predictor(policy, self.seeds.acting)
        self.predict, self.distribution = predictor.predict, predictor.distribution
        self.data_ranges: list[tuple[str, str]] = []
        """The first and last timestamp of all the data that it was trained or selected on."""
        self.has_complete_data_ranges = True
        """False if it was once stored in a format that did not record them."""

    def prepare_training(self) -> None:
        self.record_data_ranges(self.env)

    def record_data_ranges(self, env: BatchedEnv) -> None:
        self.data_ranges = sorted({*self.data_ranges, *get_capabilities(env).get_data_ranges()})

    def create_checkpoint(self) -> AgentCheckpoint:
        checkpoint = super().create_checkpoint()
        checkpoint.header.update(
            data_ranges=self.data_ranges,
            has_complete_data_ranges=self.has_complete_data_ranges,
            uses_action_masks=self.policy.uses_action_masks,
        )
        return checkpoint

    def restore(self, checkpoint: AgentCheckpoint) -> None:
        header = checkpoint.header
        self.data_ranges = [(str(first), str(last)) for first, last in header["data_ranges"]]
        self.has_complete_data_ranges = header["has_complete_data_ranges"]
        self.policy.uses_action_masks = header["uses_action_masks"]
        super().restore(checkpoint)
