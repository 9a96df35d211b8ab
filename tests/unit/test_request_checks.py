import msgspec
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest

from hw_plugin.features.input_checks.request_checks import check_travels


@pytest.mark.parametrize(
    "change",
    [{"request_id": "\ud800"}, {"priority": 2**64}, {"cache_salt": 5}],
    ids=["unencodable-text", "unencodable-number", "undecodable"],
)
def test_a_request_that_could_not_reach_the_engine_is_refused(change):
    unset = dict.fromkeys(("mm_features", "pooling_params", "lora_request", "cache_salt"))
    request = EngineCoreRequest(
        request_id="a",
        prompt_token_ids=[1],
        sampling_params=SamplingParams(),
        arrival_time=0.0,
        data_parallel_rank=None,
        **unset,
    )
    check_travels(request)
    with pytest.raises(VLLMValidationError, match="cannot be sent"):
        check_travels(msgspec.structs.replace(request, **change))
