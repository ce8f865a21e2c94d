import pytest

from cptrl.algorithms.cptpg.trainer import Trainer


@pytest.fixture
def create_trainer():
    def create(agent, progress=0.5):
        trainer = Trainer([agent], agent.processes)
        trainer.prepare_iteration([progress])
        return trainer

    return create
