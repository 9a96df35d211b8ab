"""Checks a configuration against the features that it uses, and changes nothing in it."""

from collections.abc import Collection

from hw_plugin import catalog
from hw_plugin.config import releases
from hw_plugin.config.features import check_essential_hijacks, refuse
from hw_plugin.config.vllm_types import VllmConfig


def check_config(config: VllmConfig) -> None:
    check_essential_hijacks()
    used = catalog.in_use(config)
    refuse(rule for feature in used for rule in feature.refusals(config))
    # Importing the worker and the features' parts takes seconds. The worker does that anyway.
    tested = releases.is_tested()
    checked = [feature for feature in used if feature is not catalog.PLATFORM or not tested]
    refuse(rule for feature in checked for rule in feature.drift_rules(imports_parts=not tested))
    if not tested:
        releases.warn_of_untested()


def still_unsupported(refused: list[str], hijacks: Collection[str]) -> list[str]:
    """Returns what vLLM refuses on its CPU runner, less what these hijacks let through to ours."""
    ours = {feature.lets_through for feature in catalog.FEATURES if feature.needs in hijacks}
    return [name for name in refused if name not in ours]
