import threading

import pytest
from support import REPO


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture
def steps(monkeypatch):
    """The model takes a step only when this is released."""
    from speechlm.models.causal_lm.predictor import CausalPredictor

    allowed, log_probs = threading.Semaphore(0), CausalPredictor.log_probs

    def wait(*arguments):
        assert allowed.acquire(timeout=60)
        return log_probs(*arguments)

    monkeypatch.setattr(CausalPredictor, "log_probs", wait)
    yield allowed
    allowed.release(10_000)


@pytest.fixture(scope="session")
def demo():
    from speechlm import SpeechLM

    return SpeechLM.from_pretrained(REPO / "test" / "fixtures" / "formats_3" / "demo")


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """An export that has learnt four dialogues: it repeats a clip, then says it in German."""
    import torch
    import toy
    from safetensors.torch import save_file
    from serving import SENTENCES

    from speechlm.data.packing import pack
    from speechlm.models.folder import WEIGHTS

    workdir, settings = tmp_path_factory.mktemp("talker"), ["data.mix=[dialogue]"]
    for name in "train", "valid", "test":
        toy.write_set(workdir / "data" / name, SENTENCES if name == "train" else ["red"])
    toy.write_config(workdir / "config.yaml")
    toy.tokenize(workdir, *settings)
    run = toy.make_run(workdir, *settings)
    data, model = toy.export_untrained(run)
    batch = pack(toy.examples(run.config, data, len(SENTENCES)), data.vocabulary)
    optimizer = torch.optim.Adam(model.parameters(), 0.006)
    for _ in range(120):
        optimizer.zero_grad()
        model.loss(model(batch), batch, {}).loss.sum().backward()
        optimizer.step()
    save_file(model.exported_weights(), run.experiment / "model" / WEIGHTS)
    return run.experiment / "model"
