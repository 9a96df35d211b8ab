import pytest

from hw_plugin import Refusal
from hw_plugin.config import settings
from hw_plugin.native import library
from hw_plugin.startup import activation


@pytest.mark.parametrize(
    ("value", "expected"),
    [(v, True) for v in ("1", "TRUE", "On", " yes\r\n", "")]
    + [(v, False) for v in ("0", "False", "OFF ", "no")],
)
def test_switches_as_people_type_them(monkeypatch, value, expected):
    monkeypatch.setenv("HW_PLUGIN_HIJACKS", value)
    assert settings.switch("HW_PLUGIN_HIJACKS", True) is expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("HW_PLUGIN", "maybe", "HW_PLUGIN='maybe'.*auto, on or off"),
        ("HW_PLUGIN_HIJACKS", "2", "HW_PLUGIN_HIJACKS='2'.*yes/no"),
        *(("HW_PLUGIN_THREADS", n, "from 1 to 1024") for n in ("0", "-1", "1.5", "two", "9999")),
        *(
            ("HW_PLUGIN_PREFILL_SECONDS", s, "number of seconds")
            for s in ("-1", "nan", "5ms", "0,5")
        ),
        ("HW_PLUGIN_THREAD", "2", "Did you mean HW_PLUGIN_THREADS"),
        ("hw_plugin_isa", "avx2", "Did you mean HW_PLUGIN_ISA"),
    ],
)
def test_bad_settings_name_the_cause(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(Refusal, match=message):
        settings.check()


@pytest.mark.parametrize(
    ("value", "seconds"), [("", 1), (" .5 ", 0.5), ("2 S", 2), ("OFF", None), ("0.0", None)]
)
def test_the_prefill_bound_as_people_type_it(monkeypatch, value, seconds):
    monkeypatch.setenv("HW_PLUGIN_PREFILL_SECONDS", value)
    assert settings.prefill_seconds() == seconds


def test_the_isa_is_a_cap(monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_ISA", "AVX-512")
    # What Kubernetes adds for a service named hw-plugin is not a misspelling.
    monkeypatch.setenv("HW_PLUGIN_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("HW_PLUGIN_PORT", "tcp://127.0.0.1:8000")
    settings.check()
    known = ["avx512_bf16", "avx512", "avx2", "portable"]
    assert settings.allowed_isas(known) == known[1:]
    monkeypatch.setenv("HW_PLUGIN_ISA", "sse9")
    with pytest.raises(Refusal, match="one of portable"):
        library.chosen_isa()


def test_supported_vllm_versions():
    for version in ("0.35.0", "0.35.3+cpu", "0.35.1rc1", "0.36.0", "1.2.0"):
        activation.check_vllm_version(version)
    for version in ("0.34.9", "0.9.2"):
        with pytest.raises(Refusal, match=f"does not support vLLM {version}"):
            activation.check_vllm_version(version)
