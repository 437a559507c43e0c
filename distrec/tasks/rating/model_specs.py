"""The specs of the rating task and its built-in models. Each model is SCTD with different settings."""

from typing import TYPE_CHECKING

from distrec.tasks.model_registry import ModelSpec, Settings, TaskSpec

if TYPE_CHECKING:
    from distrec.config.run import Config


def _check_config(config: Config) -> None:
    split = config.split
    if split.by in ("auto", "user", "session"):
        raise ValueError(f"split.by={split.by} is for next-item models; {config.model} takes random, folds or time")
    if split.test_file and not split.test:
        raise ValueError("split.test=false conflicts with split.test_file; set only one of them")


RATING_TASK = TaskSpec(
    "rating",
    "distrec.tasks.rating.task:RatingTask",
    _check_config,
    defaults={"split.by": "random"},
    search_space=("predictor.rank=0,8,16,32,64", "predictor.regularisation=0.25..4"),
)

_MF: Settings = {
    "sentiment.use": False,
    "propensity.kind": "none",
    "predictor.age": False,
    "predictor.drift": False,
    "predictor.implicit": False,
}
_TMF = _MF | {"predictor.age": True}
_STATIC_IPS: Settings = {"propensity.kind": "static", "propensity.measure": "unbiased"}
_DYNAMIC_IPS: Settings = {"propensity.kind": "dynamic", "propensity.measure": "unbiased"}
_PLAIN_IPS: Settings = {"propensity.strength": 1, "propensity.robust": False}

MODEL_SPECS = (
    ModelSpec(
        "sctd",
        RATING_TASK,
        paper_preset=_PLAIN_IPS | {"predictor.drift": False, "predictor.implicit": False, "combination.fill": 1},
        ablations={"no-sentiment": {"sentiment.use": False}, "no-weights": {"propensity.kind": "none"}},
    ),
    ModelSpec("avg", RATING_TASK, defaults=_MF | {"predictor.kind": "mean"}),
    ModelSpec("t-avg", RATING_TASK, defaults=_TMF | {"predictor.kind": "mean"}),
    ModelSpec("bias", RATING_TASK, defaults=_MF | {"predictor.rank": 0}),
    ModelSpec("mf", RATING_TASK, defaults=_MF),
    ModelSpec("tmf", RATING_TASK, defaults=_TMF),
    ModelSpec("ttf", RATING_TASK, defaults=_TMF | {"predictor.kind": "tensor"}),
    ModelSpec("mf-staticips", RATING_TASK, defaults=_MF | _STATIC_IPS, paper_preset=_PLAIN_IPS),
    ModelSpec("tmf-staticips", RATING_TASK, defaults=_TMF | _STATIC_IPS, paper_preset=_PLAIN_IPS),
    ModelSpec("mf-dancer", RATING_TASK, defaults=_MF | _DYNAMIC_IPS, paper_preset=_PLAIN_IPS),
    ModelSpec("tmf-dancer", RATING_TASK, defaults=_TMF | _DYNAMIC_IPS, paper_preset=_PLAIN_IPS),
)
