from gacc.launcher.assembly import loggers
from tests.ranks import configure


def test_secrets_are_not_sent_to_weights_and_biases(monkeypatch):
    monkeypatch.setattr(loggers, "find_spec", lambda name: True)
    monkeypatch.setattr(loggers, "WeightsAndBiases", lambda project, config, name: config)
    keys = {"slurm.setup": ["export HF_TOKEN=s3cret"], "task.api_key": "s3cret", "task.hub": {"hf_token": "s3cret"}}
    keys |= {"task.source": "postgres://me:s3cret@db/rows", "task.eos_token": "</s>", "log.wandb": "trial"}
    (sent,) = loggers.build_loggers(configure(keys), rank=0)
    assert "s3cret" not in str(sent)
    assert (sent["task"]["source"], sent["task"]["eos_token"]) == ("postgres://(hidden)@db/rows", "</s>")
