"""The specs of the next-item task and its built-in models. Factories are paths, so PyTorch is not imported."""

from typing import TYPE_CHECKING

from distrec.tasks.model_registry import ModelSpec, Settings, TaskSpec

if TYPE_CHECKING:
    from distrec.config.run import Config

PRIMARY_METRIC = "ndcg@10"


def _check_config(config: Config) -> None:
    split = config.split
    if split.by in ("random", "folds"):
        raise ValueError(f"split.by={split.by} is for rating models; {config.model} takes auto, user, time or session")
    if split.fold or split.test_file:
        key = "split.fold" if split.fold else "split.test_file"
        raise ValueError(f"{key} is for rating models, and {config.model} predicts next items")


NEXT_ITEM_TASK = TaskSpec(
    "next-item",
    "distrec.tasks.next_item.task:NextItemTask",
    _check_config,
    inspector="distrec.tasks.next_item.inspector:NextItemInspector",
    search_space=(
        "optimiser.learning_rate=0.0005..0.008",
        "network.dropout=0.1..0.6",
        "network.width=32,64,128",
        "network.blocks=1..3",
    ),
)

# The published networks embed item ids only, score by dot product, and train on the next item only.
_PUBLISHED_SETTINGS: Settings = {
    "network.width": 64,
    "network.blocks": 2,
    "network.categories": False,
    "network.titles": False,
    "network.time": False,
    "network.cosine": 0,
    "network.ahead": 0,
    "network.decay": 0,
    "rerank": False,
}
BASELINE_DEFAULTS: Settings = _PUBLISHED_SETTINGS | {"network.views": "whole", "graph.kind": "none", "patience": 5}

_MABSREC = ModelSpec(
    "mabsrec",
    NEXT_ITEM_TASK,
    "distrec.tasks.next_item.encoders.mabsrec:MABSRec",
    paper_preset={
        **_PUBLISHED_SETTINGS,
        "network.causal": False,
        "network.samples": 0,
        "network.sparse": False,
        "network.views": "bias",
        "network.heads": 1,
        "network.dropout": 0.4,
        "graph.kind": "propagate",
        "graph.reach": 1,
        "graph.kept": 2**31 - 1,
        "graph.edges": 2**62,
        "graph.dropout": 0.4,
        "optimiser.learning_rate": 1e-3,
        "optimiser.batch": 512,
        "optimiser.average": 0,
        "patience": 10,
    },
    ablations={
        "no-ranker": {"rerank": False},
        "no-graphs": {"graph.kind": "none"},
        "mean-fusion": {"network.fusion": "mean"},
        "neither": {"graph.kind": "none", "network.fusion": "mean"},
        "one-view": {"network.views": "whole"},
    },
)


def _create_baseline_spec(name: str, factory: str, defaults: Settings | None = None) -> ModelSpec:
    """`factory` is relative to this package, and `defaults` override `BASELINE_DEFAULTS`."""
    return ModelSpec(name, NEXT_ITEM_TASK, f"distrec.tasks.next_item.{factory}", BASELINE_DEFAULTS | (defaults or {}))


MODEL_SPECS = (
    _MABSREC,
    _create_baseline_spec("popular", "baselines.counting:PopularBaseline"),
    _create_baseline_spec("trending", "baselines.counting:TrendingBaseline"),
    _create_baseline_spec("pairs", "baselines.counting:PairsBaseline"),
    _create_baseline_spec("repeat", "baselines.counting:RepeatBaseline"),
    _create_baseline_spec("recent", "baselines.counting:RecentBaseline"),
    _create_baseline_spec("itemknn", "baselines.counting:ItemKnnBaseline"),
    _create_baseline_spec("ease", "baselines.counting:EaseBaseline"),
    _create_baseline_spec("sasrec", "encoders.sasrec:SASRec"),
    _create_baseline_spec("caser", "encoders.caser:Caser"),
    _create_baseline_spec("cl4srec", "encoders.cl4srec:CL4SRec"),
    _create_baseline_spec("duorec", "encoders.duorec:DuoRec"),
    _create_baseline_spec("gru4rec", "encoders.gru4rec:GRU4Rec", {"network.dropout": 0.3}),
    _create_baseline_spec(
        "dcrec", "encoders.dcrec:DCRec", {"network.sparse": False, "graph.keep_own": True, "graph.dropout": 0.3}
    ),
    _create_baseline_spec(
        "maerec", "encoders.maerec:MAERec", {"network.sparse": False, "graph.reach": 3, "graph.kept": 20}
    ),
)
