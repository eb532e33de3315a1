"""A transformers model as the reference of its files, with no glue. The models are tiny."""

import shutil
from pathlib import Path

import onnx_ir as ir
import pytest
import torch

import opcheck
from benchmarks import planting
from opcheck import Options
from opcheck.api import targets
from opcheck.models.hub import layouts
from tests.support import command

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 99}
MISTRAL = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.4}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 99}
TOKENS = torch.tensor([[5, 17, 40, 8, 23, 61]])
PLAIN = Options(probes=["example"])


def exported(folder, kind, **settings):
    """The model, and its files under optimum's names."""
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(folder / "model")
    for part in targets.load(f"hf:{folder / 'model'}").parts():
        file = folder / "onnx" / f"{part.part.name}.onnx"
        file.parent.mkdir(exist_ok=True)
        torch.onnx.export(part.model, (), file, verbose=False, **part.export_kwargs)
    return model, folder


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return exported(folder, "MistralForCausalLM", **MISTRAL, sliding_window=80)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    settings = {**T5, "decoder_start_token_id": 0, "relative_attention_max_distance": 40}
    return exported(tmp_path_factory.mktemp("t5"), "T5ForConditionalGeneration", **settings)


def planted(source, file, plant):
    shutil.copytree(source / "onnx", "shipped")
    model = ir.load(source / "onnx" / file)
    plant(model.graph)
    ir.save(model, Path("shipped", file))
    return "shipped"


def blamed(run):
    return [result.module for result in run.nodes if result.verdict == "fail"]


def test_a_folder_gives_its_files_in_order_and_names_its_other_precisions():
    names = ["encoder_model", "decoder_model_merged", "vision"]
    names += ["encoder_model_q4", "decoder_model_merged_q4", "decoder_model_merged_fp16"]
    Path("repo/onnx").mkdir(parents=True)
    for name in names:
        Path(f"repo/onnx/{name}.onnx").touch()

    def stems(path):
        return [file.stem for file in layouts.files_at(Path(path))[0]]

    assert stems("repo") == names[:2]
    assert stems("repo/onnx/decoder_model_merged_q4.onnx") == names[3:5]
    assert stems("repo/onnx/decoder_model_merged_fp16.onnx") == [names[0], names[5]]
    precisions, left = layouts.files_at(Path("repo"))[1]
    assert "fp16, q4" in precisions and "merged_fp16.onnx" in precisions and "vision.onnx" in left
    with pytest.raises(opcheck.InputError, match="holds no ONNX file"):
        opcheck.compare(torch.nn.ReLU(), (torch.ones(1),), ".")


@pytest.mark.slow
def test_a_decoder_is_compared_on_its_tokens_alone(mistral):
    model, folder = mistral
    [run] = opcheck.compare(model, (TOKENS,), folder).runs
    assert (run.status, run.steps.count, run.steps.first_wrong) == (0, 32, None)
    assert run.steps.top_token_agreement == 1 and run.file.endswith("model.onnx")
    assert command("compare", f"hf:{folder / 'model'}", str(folder), "--steps", "3").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("window", "step"), [(16, 11), (50, 4)])
def test_a_lost_window_is_found_where_the_text_outgrows_it(mistral, window, step):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        mistral[1] / "model", sliding_window=window
    )
    report = opcheck.compare(model, (TOKENS,), mistral[1] / "onnx/model.onnx")
    assert (report.status, report.runs[0].steps.first_wrong) == (1, step)
    report.save_html("page.html")
    assert Path("page.html").read_text().count("<circle") == report.runs[0].steps.count


@pytest.mark.slow
def test_a_fault_is_placed_in_its_layer_shown_as_text_and_mended(mistral):
    model, folder = mistral
    words = {"[UNK]": 0, **{f"w{number}": number for number in range(1, 99)}}
    transformers.BertTokenizer(words).save_pretrained(folder / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    shipped = planted(folder, "model.onnx", planting.scaled("past_key_values.1.value", -1.0))

    [run] = opcheck.compare(model, (TOKENS,), shipped, options=PLAIN).runs
    assert run.steps.first_wrong == 1 and blamed(run)[0].startswith("model.layers.1.self_attn")
    before, expected, actual = run.steps.texts
    assert before.startswith("w5 w17") and expected.split()[0] != actual.split()[0]

    report = opcheck.fix(model, (TOKENS,), "fixed.onnx", source="shipped/model.onnx", options=PLAIN)
    assert (report.status, report.runs[0].steps.first_wrong) == (0, None)


@pytest.mark.slow
def test_a_file_that_ignores_its_mask_fails_on_left_padding(mistral):
    model, folder = mistral
    shipped = planted(folder, "model.onnx", planting.all_ones("attention_mask"))
    [run] = opcheck.compare(model, (TOKENS,), shipped).runs
    assert run.status == 1 and "padded on the left" in run.steps.trigger


@pytest.mark.slow
def test_each_file_of_an_encoder_and_a_decoder_has_its_own_run(t5):
    model, folder = t5
    plant = planting.wired("past_key_values.1.encoder.key", "past_key_values.0.encoder.key")
    runs = opcheck.compare(
        model, (TOKENS,), planted(folder, "decoder_with_past_model.onnx", plant)
    ).runs
    assert {Path(run.file).stem: run.status for run in runs} == {
        "decoder_with_past_model": 1,
        "encoder_model": 0,
        "decoder_model": 0,
    }
    assert runs[0].steps.first_wrong == 1 and blamed(runs[0])[0].startswith("decoder.block.1")


@pytest.mark.slow
def test_a_wrong_encoder_is_the_only_file_to_be_blamed(t5):
    model, folder = t5
    shipped = planted(folder, "encoder_model.onnx", planting.scaled("input_ids", 0))
    runs = opcheck.compare(model, (TOKENS,), shipped, options=PLAIN).runs
    assert [Path(run.file).stem for run in runs if run.status] == ["encoder_model"]
    assert runs[0].steps.first_wrong == 0


@pytest.mark.slow
def test_a_mask_and_token_types_need_not_be_named():
    model = transformers.BertModel(transformers.BertConfig(**SMALL, num_attention_heads=2)).eval()
    inputs = {"input_ids": TOKENS, "attention_mask": TOKENS > 0, "token_type_ids": TOKENS * 0}
    torch.onnx.export(model, (), "bert.onnx", kwargs=inputs, verbose=False)
    options = Options(probes=["example"], inputs=[(TOKENS.flip(1),)])
    [run] = opcheck.compare(model, (TOKENS,), "bert.onnx", options=options).runs
    assert (run.status, run.steps, run.whole_model.compared_on) == (0, None, ("example", "user"))


@pytest.mark.slow
def test_the_files_of_transformers_own_exporter():
    exporters = pytest.importorskip("transformers.exporters")
    settings = transformers.MistralConfig(**MISTRAL, sliding_window=16)
    model = transformers.MistralForCausalLM(settings).eval()
    inputs = {"input_ids": TOKENS.repeat(2, 1), "attention_mask": torch.ones(2, 6).long()}
    config = exporters.OnnxConfig(dynamic=True)
    exporters.OnnxExporter().export_for_generation(model, inputs, config).save_pretrained("own")
    decode, prefill = opcheck.compare(model, (TOKENS,), "own").runs
    assert (decode.status, prefill.status, decode.steps.count) == (0, 0, 32)
