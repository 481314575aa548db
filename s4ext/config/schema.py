"""The schema of a run's config. docs/cli.md describes each key."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    create_model,
    field_validator,
    model_validator,
)

from s4ext.errors import S4Error, check_format
from s4ext.evaluation.scorer import METRICS
from s4ext.families import FAMILIES, Family
from s4ext.families.vit import largest_image_size
from s4ext.latency import LatencyTable, Target
from s4ext.search import direction, evolution, exploration, s3
from s4ext.search.gradient import MAX_SAMPLES
from s4ext.search.scoring import check_option
from s4ext.space import Budget, SearchSpace, parse_size
from s4ext.space.costs import LATENCY
from s4ext.space.values import is_collection
from s4ext.times import latency_limit
from s4ext.training.recipe import MAX_EPOCHS, Recipe
from s4ext.training.sampling import Sampling
from s4ext.validation import validated

FORMAT = 1

# The default rate is for small models from scratch, and would undo what weights have learnt.
_FINE_TUNING_LR = 1e-4


def _fine_tuning(recipe: dict[str, Any]) -> dict[str, Any]:
    """A rate that is given is every layer's, as it is from scratch."""
    is_relative = "lr" not in recipe and recipe.get("optimizer") != "muon"
    return {"optimizer": "adamw", "lr": _FINE_TUNING_LR, "relative_lr": is_relative} | recipe


def _choices(given: Any) -> Any:
    """Numbers in lists of any depth, for `SearchSpace` to judge."""
    if isinstance(given, str) and "," in given:
        raise S4Error(f"put the choices in brackets, as in [2, 3, 4], not {given!r}")
    if is_collection(given):
        return [_choices(each) for each in given]
    if isinstance(given, dict):
        raise S4Error("a dimension takes a list of choices, and only space.steps takes names")
    return _NUMBER.validate_python(given) if isinstance(given, str) else given


def _latency(given: Any) -> int | str:
    """A time or a share. A plain number is for a family that has a cost of this name."""
    if any(LATENCY in family.costs for family in FAMILIES.values()):
        with suppress(S4Error):
            return parse_size(given)
    return latency_limit(given)


_NUMBER = TypeAdapter(float)
Size = Annotated[int, BeforeValidator(parse_size)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)


class SpaceConfig(Section):
    """Its other keys are the dimensions that the family declares."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[Any, BeforeValidator(_choices)]] = Field(init=False)

    steps: dict[str, float] = {}
    per_block: bool = True

    def build(self, family: Family) -> SearchSpace:
        choices = self.model_dump(exclude_none=True)
        return SearchSpace.from_dict(family.choosing(choices), choices)


class BudgetConfig(Section):
    """Its other keys are NAME or min_NAME, for the costs that families declare."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Size | None] = Field(init=False)

    params: Size | None = None
    macs: Size | None = None
    min_params: Size | None = None
    latency: Annotated[int | str, BeforeValidator(_latency)] | None = None
    rule: str = "center"

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        costs = {cost for family in FAMILIES.values() for cost in family.costs}
        known = {"rule", LATENCY, *costs, *(f"min_{cost}" for cost in costs)}
        if isinstance(given, dict):
            Section.model_validate({key: given[key] for key in given if key not in known})
        return given

    @property
    def timed(self) -> str | None:
        """The limit that needs a table of times, if there is one."""
        return self.latency if isinstance(self.latency, str) else None

    def build(self) -> Budget:
        """The limits that need no table."""
        return Budget(**self.model_dump(exclude={LATENCY} if self.timed else None))

    def with_table(self, table: LatencyTable, space: SearchSpace) -> Budget:
        """All the limits. A share is of the space's largest subnet."""
        limit = table.limit(str(self.timed), space.family, space.largest)
        return Budget(**self.model_dump(exclude={LATENCY}), latency=limit, latency_table=table)


class TargetConfig(Section):
    """What is left out is the `table` file's, or else the default of `Target`."""

    runtime: str | None = None
    device: str | None = None
    batch_size: int | None = None
    threads: int | None = None
    dtype: str | None = None
    table: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.build()
        return self

    def build(self) -> Target:
        given = self.model_dump(exclude={"table"}, exclude_none=True)
        if str(self.dtype).lower() == "int8":
            # No other runtime has it.
            given.setdefault("runtime", "onnxruntime")
        return Target(**given)


class ExploreConfig(Section):
    method: str = "s4"
    iterations: int = Field(default=3, ge=0)
    samples: int = Field(default=100, ge=2, le=MAX_SAMPLES)
    estimator: str = "default"
    move: str = "cosine"
    survey: int = Field(default=300, ge=0, le=MAX_SAMPLES)
    threshold: float = Field(default=s3.THRESHOLD, ge=0, le=1)
    warm_start: bool = True
    warm_epochs: int | None = Field(default=None, ge=1, le=MAX_EPOCHS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_option("method", self.method, exploration.METHODS)
        check_option("move", self.move, direction.MOVES)
        if self.warm_epochs and not self.warm_start:
            raise S4Error("warm_epochs is for a warm start: set warm_start, or leave it out")
        return self

    @property
    def moves(self) -> int:
        """The most that the space makes."""
        return 0 if self.method == "fixed" else self.iterations

    def arguments(self) -> dict[str, Any]:
        """Those of `explore`, which leaves training to its caller."""
        return self.model_dump(exclude={"warm_start", "warm_epochs"})


class SearchConfig(Section):
    metric: str = "accuracy"
    method: str = "evolution"
    generations: int = Field(default=20, ge=1)
    population: int = Field(default=50, ge=1, le=evolution.MAX_POPULATION)
    parents: int = Field(default=10, ge=1)
    racing: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_option("metric", self.metric, METRICS)
        check_option("method", self.method, evolution.METHODS)
        if self.generations * self.population > evolution.MAX_CANDIDATES:
            raise S4Error(f"generations x population is at most {evolution.MAX_CANDIDATES:,}")
        return self


class EvaluateConfig(Section):
    backend: Literal["native", "triton", "torch", "auto"] | None = None
    dtype: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"


@dataclass(frozen=True, kw_only=True)
class Retraining(Recipe):
    sampling: Sampling = "single"
    finetune: bool | None = None
    """Whether to start from inherited weights. None does so wherever there are any."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampling != "single":
            raise S4Error("sampling is for supernets: set train.sampling instead")


class CommonConfig(Section):
    format: int = Field(default=FORMAT, ge=1)
    data: str | None = Field(default=None, min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**64)
    device: str = "auto"
    budget: BudgetConfig = BudgetConfig()
    target: TargetConfig = TargetConfig()

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """First of all: a newer format's keys would otherwise be called unknown."""
        if (found := str(settings.get("format"))).isdecimal():
            check_format("the config", int(found), FORMAT)
        return settings

    @field_validator(
        "target", "family", "explore", "search", "evaluate", mode="before", check_fields=False
    )
    @classmethod
    def _allow_empty(cls, section: Any) -> Any:
        return {} if section is None else section


class ScoringConfig(CommonConfig):
    """What it takes to score and search a saved supernet."""

    search: SearchConfig = SearchConfig()
    evaluate: EvaluateConfig = EvaluateConfig()


class TrainingConfig(CommonConfig):
    """What it takes to train a saved supernet further."""

    train: Recipe = Recipe()
    retrain: Retraining = Retraining()

    @classmethod
    def _starts_trained(cls, settings: dict[str, Any]) -> bool:
        return True

    @model_validator(mode="before")
    @classmethod
    def _default_to_fine_tuning(cls, settings: dict[str, Any]) -> dict[str, Any]:
        train, retrain = (settings.get(name) or {} for name in ("train", "retrain"))
        if not (
            cls._starts_trained(settings) and isinstance(train, dict) and isinstance(retrain, dict)
        ):
            return settings
        retrain = retrain | {"finetune": True} if retrain.get("finetune") is None else retrain
        if validated(Retraining, {"finetune": retrain["finetune"]}).finetune:
            retrain = _fine_tuning(retrain)
        return settings | {"train": _fine_tuning(train), "retrain": retrain}


class Config(ScoringConfig, TrainingConfig):
    """A whole run."""

    budget: BudgetConfig
    pretrained: str | None = Field(default=None, min_length=1)
    family: dict[str, Any] = {}
    space: SpaceConfig
    explore: ExploreConfig = ExploreConfig()

    @classmethod
    def _starts_trained(cls, settings: dict[str, Any]) -> bool:
        return bool(settings.get("pretrained"))

    @field_validator("space", mode="before")
    @classmethod
    def _read_autoformer(cls, section: Any) -> Any:
        is_path = isinstance(section, str) and section.lower().endswith((".yaml", ".yml"))
        return SearchSpace.from_autoformer(section).to_dict() if is_path else section

    @property
    def warm_train(self) -> Recipe:
        """For a supernet that starts from another's weights."""
        epochs = self.explore.warm_epochs
        return replace(self.train, epochs=epochs) if epochs else self.train.halved()

    def build_family(self, **defaults: Any) -> Family:
        """The family with its options typed. It gets those of `defaults` that it takes."""
        options = dict(self.family)
        name = options.pop("name", defaults.get("name"))
        if name is None:
            raise S4Error(f"family.name is missing: it is one of {', '.join(FAMILIES)}")
        name = name.lower() if isinstance(name, str) and name not in FAMILIES else name
        check_option("family.name", name, list(FAMILIES))
        if defaults.get("name", name) != name:
            # Another family's options may share a name with this one's, but not a meaning.
            defaults = {}
        taken = {field.name for field in fields(FAMILIES[name]) if field.init}
        if (sizes := getattr(self.space, "image_size", None)) is not None:
            defaults["image_size"] = largest_image_size(sizes)
        options = {key: value for key, value in defaults.items() if key in taken} | options
        holder = create_model("Holder", __base__=Section, family=(FAMILIES[name], ...))
        try:
            return dict(validated(holder, {"family": options}))["family"]
        except S4Error as error:
            unset = sorted(taken - self.family.keys())
            notes = [self._origin(key) for key in unset if re.search(rf"\b{key} \d", str(error))]
            raise S4Error(". ".join([str(error), *notes])) from None

    def _origin(self, option: str) -> str:
        """Of a family's option that the config leaves out."""
        if option == "image_size" and hasattr(self.space, option):
            return "That image_size is the largest of space.image_size"
        if self.pretrained:
            return f"That {option} is {self.pretrained}'s own"
        return f"That {option} is the default, which family.{option} changes"
