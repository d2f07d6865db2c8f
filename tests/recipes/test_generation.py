"""`gacc generate`, `gacc chat` and `eval.prompts`, beside `generate` of `transformers` on the export."""

import io
import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import tokenizers
import torch

transformers = pytest.importorskip("transformers")

from gacc.launcher.training.launch import launch_training  # noqa: E402
from gacc.launcher.training.writer import Decoding, draw  # noqa: E402
from gacc.recipes import generation  # noqa: E402
from gacc.recipes.backbones import cache  # noqa: E402
from gacc.recipes.task import TextTask  # noqa: E402
from tests import families  # noqa: E402
from tests.cli import gacc_here, line_recipe  # noqa: E402
from tests.launcher.checkpoint.runs import go_each  # noqa: E402
from tests.ranks import configure  # noqa: E402
from tests.recipes.samples import write_text  # noqa: E402
from tests.recipes.sft import jobs  # noqa: E402

NEW = 12
SHORT = {"train.steps": 1, "batch.size": 2, "eval.max_new_tokens": NEW}
QLORA = jobs.LORA | {"lora.quantize": "nf4", "optimizer.lr": 1.0}


def keys_of(source):
    return jobs.keys_of(source) | SHORT


def train(run, keys):
    launch_training(configure(SHORT | keys | {"run.dir": str(run), "launch.nproc": 1}))
    return run


def user(text):
    return {"role": "user", "content": text}


def their_reply(folder, turns):
    model = families.load(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**asked, max_new_tokens=NEW, do_sample=False)[0, asked["input_ids"].size(1) :]
    return tokenizer.decode(new).removesuffix("<|im_end|>").removesuffix("</s>")


def texts_of(lines):
    return [json.loads(line)["text"] for line in lines.splitlines()]


def generate(run, *flags):
    done = gacc_here("generate", run, "--max-new-tokens", NEW, *flags)
    assert done.status == 0, done.err
    return done


def chat(monkeypatch, run, typed, *flags):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    return gacc_here("chat", run, "--max-new-tokens", NEW, "--json", *flags)


def forbid_whole_rows(_=None):
    generation._whole = None


@pytest.fixture
def only_cached(monkeypatch):
    monkeypatch.setattr(generation, "_whole", None)
    monkeypatch.setattr(cache, "_SPARE", 1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A LoRA run of gacc's own Llama, with a window in one layer. Its data is gone."""
    folder = tmp_path_factory.mktemp("llama")
    source = jobs.write(folder / "model")
    run = train(folder / "run", keys_of(source) | jobs.LORA | {"train.steps": 2, "optimizer.lr": 1.0, "ema.decay": 0.9})
    for name in "train.jsonl", "eval.jsonl":
        (source / name).unlink()
    families.export(run, "merged")
    return run


def assert_writes_as_the_export(run):
    expected = [their_reply(run / "merged", [user(prompt)]) for prompt in jobs.PROMPTS]
    assert all(expected)
    assert texts_of((run / "samples.jsonl").read_text()) == expected
    out = generate(run, "--json", *(f"--prompt={prompt}" for prompt in jobs.PROMPTS)).out
    assert [json.loads(line) for line in out.splitlines()] == [
        {"prompt": prompt, "text": text} for prompt, text in zip(jobs.PROMPTS, expected, strict=True)
    ]


def test_a_lora_run_of_the_native_llama_writes_the_text_of_its_export(llama, only_cached):
    assert_writes_as_the_export(llama)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("qwen3_moe", QLORA), pytest.param("qwen3_5", {}, marks=pytest.mark.slow)],
)
def test_a_run_through_transformers_writes_the_text_of_its_export(tmp_path, only_cached, kind, keys):
    run = train(tmp_path / "run", keys_of(families.write(tmp_path / "model", kind)) | keys)
    families.export(run, "merged")
    assert_writes_as_the_export(run)


@pytest.mark.slow
def test_every_layout_continues_prompts_with_a_cache(tmp_path):
    layouts = [{"sharding.stage": 3}, {"pipeline.stages": 2}, {"parallel.tensor": 2}]
    for source in jobs.write(tmp_path / "llama"), families.write(tmp_path / "hybrid", "qwen3_5_moe"):
        keys = keys_of(source) | {"optimizer.lr": 0.0}
        runs = [(source.with_name(f"{source.name}-{index}"), keys | each) for index, each in enumerate(layouts)]
        expected = [their_reply(source, [user(prompt)]) for prompt in jobs.PROMPTS]
        for (run, _), outcome in zip(runs, go_each(2, runs, forbid_whole_rows), strict=True):
            assert not isinstance(outcome, Exception), outcome
            assert texts_of((run / "samples.jsonl").read_text()) == expected, run.name


def test_a_student_of_a_mix_writes_and_exports_without_its_teacher(tmp_path):
    source = jobs.write(tmp_path / "model")
    teacher = shutil.copytree(source, tmp_path / "teacher")
    mix = {name: {"path": str(source / f"{name}.jsonl"), "weight": "size"} for name in ("train", "eval")}
    keys = jobs.keys_of(source, path=None, eval_path=None, mix=mix, holdout=0) | SHORT
    run = train(
        tmp_path / "run", keys | {"task._target_": "gacc.recipes.distill.distill", "task.teacher": str(teacher)}
    )
    shutil.rmtree(teacher)
    card = (families.export(run, "merged") / "README.md").read_text()
    assert "`train.jsonl` (17 samples, 81% of the mix)" in card
    assert_writes_as_the_export(run)


def test_new_text_is_decoded_from_the_start_of_a_character():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    corpus = SimpleNamespace(tokenizer=SimpleNamespace(backend=backend))
    lead = generation.Generator(corpus, None, (), None, False)._lead(list(("ሰ" * 20).encode()))
    assert backend.decode(lead) == "ሰ" * 6


def test_a_gpt_goes_on_past_its_last_position_with_its_last_tokens(tmp_path):
    data = {"path": write_text(tmp_path / "a.txt"), "tokenizer": "bytes", "seq_len": 8}
    model = {"layers": 1, "hidden": 16, "config": {"initializer_range": 0.5}}
    keys = {"task._target_": "gacc.recipes.gpt.GptTask", "task.model": model, "task.data": data}
    run = train(tmp_path / "run", keys | {"eval.prompts": ["a", "film"]})
    exported = families.load(families.export(run, "merged"))
    expected = []
    for prompt in b"a", b"film":
        ids = list(prompt)
        for _ in range(NEW):
            ids.append(exported(torch.tensor([ids[-8:]])).logits[0, -1].argmax().item())
        expected.append(bytes(ids[len(prompt) :]).decode(errors="replace"))
    assert texts_of((run / "samples.jsonl").read_text()) == expected
    assert texts_of(generate(run, "--json", "--prompt=a", "--prompt=film").out) == expected
    for words, cause in (
        (["generate", "--prompt=much too long"], "has 13 tokens, and the model has 8 positions"),
        (["generate", "--prompt=a", "--system=Be kind"], "--system needs a run on conversations"),
        (["chat"], "trained on plain text. Use `gacc generate"),
    ):
        done = gacc_here(*words, run)
        assert done.status == 2 and cause in done.err and not done.out


def test_a_chat_has_its_system_message_and_its_earlier_turns(llama, monkeypatch):
    done = chat(monkeypatch, llama, "\ufeffred fox\r\n\nblue \\\nbird\n/clear\nhill\n/exit\nmore\n", "--system=Sing")
    system = {"role": "system", "content": "Sing"}
    first = their_reply(llama / "merged", [system, user("red fox")])
    turns = [system, user("red fox"), {"role": "assistant", "content": first}, user("blue \nbird")]
    later = [their_reply(llama / "merged", each) for each in (turns, [system, user("hill")])]
    assert texts_of(done.out) == [first, *later]


def test_a_chat_forgets_its_oldest_turns_when_the_context_is_full(llama, monkeypatch):
    long = "red fox " * 40 + "sings " * 30
    done = chat(monkeypatch, llama, f"{long}\n{long}\n{long * 3}\n")
    assert texts_of(done.out) == [their_reply(llama / "merged", [user(long)])] * 2
    assert "forgets the oldest 1 exchange" in done.err
    assert done.status == 2 and "the model has 256 positions" in done.err


def test_text_is_shown_as_it_comes_in_whole_characters_and_stays_text(llama, monkeypatch):
    steps = ["a", "a\ufffd", "aé", "aé\t\x1b[2J", "aé\t\x1b[2J\ufffd"]
    shown = []

    def stream(*_):
        for text in steps:
            yield generation.Written(text, False)
            shown.append(sys.stdout.getvalue())

    monkeypatch.setattr(TextTask, "stream", stream)
    done = generate(llama, "--prompt=x")
    assert shown == ["a", "a", "aé", "aé\t\\x1b[2J", "aé\t\\x1b[2J"]
    assert done.out == "aé\t\\x1b[2J\ufffd\n" and "cut off at --max-new-tokens" in done.err


def test_the_flags_choose_the_weights_and_how_to_sample(llama):
    def text(*flags):
        return texts_of(generate(llama, "--json", "--prompt=red fox", *flags).out)[0]

    greedy = text("--best")
    assert text("--ema") == their_reply(families.export(llama, "average", "--ema"), [user("red fox")]) != greedy
    assert text("--temperature=2", "--seed=1") == text("--temperature=2", "--seed=1") != greedy
    assert text("--temperature=2", "--top-p=1e-9") == greedy


def test_tokens_are_drawn_by_their_probabilities_at_the_temperature():
    logits = (torch.tensor([0.1, 0.5, 0.15, 0.25]).log() / 2).expand(20_000, -1)
    drawn = draw(logits, Decoding(1, temperature=0.5, top_p=0.7), torch.Generator().manual_seed(0))
    assert (drawn.bincount(minlength=4) / len(drawn)).tolist() == pytest.approx([0, 2 / 3, 0, 1 / 3], abs=0.01)


def test_what_cannot_write_is_refused_with_its_cause(llama, tmp_path):
    assert gacc_here(*line_recipe(tmp_path), f"run.dir={tmp_path / 'line'}", "train.steps=1").status == 0
    data = {"path": write_text(tmp_path / "a.txt"), "tokenizer": "bytes", "seq_len": 8}
    keys = {"task._target_": "gacc.recipes.bert.BertTask", "task.model": {"layers": 1, "hidden": 8}, "task.data": data}
    mute = shutil.copytree(llama, tmp_path / "mute")
    settings = mute / "tokenizer/tokenizer_config.json"
    settings.write_text(settings.read_text().replace("in messages %}", "in messages if turn.role != 'system' %}"))
    for words, cause in (
        ([tmp_path], "holds no checkpoint"),
        ([tmp_path / "line"], "this run's task has no `generate`"),
        ([train(tmp_path / "bert", keys)], "`gacc generate` needs a causal language model"),
        ([llama, "--seed=1"], "--seed has no effect on greedy text"),
        ([llama, "--prompt=\udce9"], "is not valid text"),
        ([mute, "--system=Sing"], "its template leaves out a system message"),
    ):
        done = gacc_here("generate", "--prompt=a", *words)
        assert done.status == 2 and cause in done.err, done.err


def test_a_changed_base_is_refused(tmp_path):
    source = jobs.write(tmp_path / "model")
    run = train(tmp_path / "run", keys_of(source) | jobs.LORA | {"eval.prompts": []})
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    done = gacc_here("generate", run, "--prompt=a")
    assert done.status == 2 and "The base model has changed" in done.err
