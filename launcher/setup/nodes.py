"""The setup of node 0, which owns the run, and of the nodes that follow it."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from psenet.configs.loader import apply_options, to_plain, validate
from psenet.configs.loader.auto import with_value
from psenet.configs.loader.draft import Draft, plain_copy
from psenet.configs.schema import RunConfig
from psenet.configs.schema.training import AUTO, LoaderConfig, TrainConfig
from psenet.errors import CheckpointError, ConfigError
from psenet.launcher.engine.task import Task, asking, model_to_inspect
from psenet.launcher.runs import migrations
from psenet.launcher.runs.checkpoint import Damaged, flat_config
from psenet.launcher.runs.inputs import INPUTS, Inputs, as_stored, read_inputs, records_folder, write_inputs
from psenet.launcher.runtime.placement import Placement, Resources
from psenet.launcher.setup.changes import Changes, changed_values
from psenet.launcher.setup.command import Command, own_settings, shared_settings
from psenet.launcher.setup.task_inputs import Fetch, TaskInputs, inputs_for
from psenet.system import files
from psenet.system.addresses import parse_address
from psenet.system.user_code import working_in

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a node trains. `changes`, `facts`, `offered` and `store` cover the data that the task has read so far."""

    config: RunConfig
    #: The folder in which the user's code runs.
    home: Path
    command: Command
    task_inputs: TaskInputs
    #: What `store` writes. Another node than 0 has only its own settings, by dotted key.
    inputs: Inputs
    node_rank: int = 0
    changed: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def values(self) -> dict[str, Any]:
        """The whole config, as JSON holds it."""
        return as_stored(to_plain(self.config))

    @property
    def data(self) -> LoaderConfig:
        return self.config.data

    @property
    def options(self) -> TrainConfig:
        return self.config.train_cfg

    @property
    def make_task(self) -> Callable[[], Task]:
        """It can be pickled."""
        return self.task_inputs.task_maker(self.config)

    @property
    def changes(self) -> Changes:
        matter = any(not key.startswith(self.task_inputs.incidental) for key in self.changed)
        return Changes(self.changed, bear_on_weights=matter or self.task_inputs.has_other_data())

    @property
    def may_change_data(self) -> bool:
        """Whether the data may have another fingerprint than the checkpoint's. A new argument may name other data."""
        has_new_arguments = any(key.startswith("task.") for key in self.changed)
        return self.task_inputs.guards_its_data or self.command.reload_data or has_new_arguments

    def facts(self) -> dict[str, str]:
        """Digests by name, which must be equal on all nodes."""
        return self.task_inputs.facts()

    def store(self, run: Path, resources: Resources | None) -> "Setup":
        """Write the inputs and the records. The tasks that the result makes read those."""
        records = records_folder(run.absolute(), self.node_rank)
        stored = self.task_inputs.store(records, self.home)
        folder = records if self.node_rank else run
        if self.inputs.values or (folder / INPUTS).exists():
            with files.writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
            write_inputs(folder, replace(self.inputs, home=str(self.home), resources=resources), self.home)
        return replace(self, task_inputs=stored)

    def for_followers(self) -> Any:
        """The `leaders` of `follow`, as JSON."""
        return {
            "config": self.values,
            "asked": self.command.own_settings(),
            "home": str(self.home),
            "is_at_home": self.home == self.command.folder,
            "digests": self.task_inputs.digests(),
        }

    def offered(self) -> Mapping[str, Path]:
        """The files that the other nodes may fetch."""
        return self.task_inputs.offered()


def lead(command: Command, continued: Path | None, saved_config: dict[str, Any] | None, placement: Placement) -> Setup:
    """`continued` is the folder of the run that is resumed or branched from, and `saved_config` its checkpoint's."""
    saved_config = saved_config and migrations.upgrade_config(plain_copy(saved_config))
    stored = _stored_inputs(continued, saved_config) if continued else None
    if stored is None and command.given is None:
        raise CheckpointError(f"{continued} has stored no config. Give the run's CONFIG too.")
    here = command.folder
    home = stored.find_home(continued) if stored and continued else here
    began_in = Path(stored.home).absolute() if stored else here
    if home != here:
        _log.info(f"Working in {home}, as the run did before.")

    if stored:
        inputs_for(Draft(stored.values, "")).relocate(stored.values, began_in, home)
    draft = command.draft_over(stored) if stored else command.draft()
    task_inputs = inputs_for(draft)
    task_inputs.relocate(draft.values, here, here)
    if continued:
        task_inputs.continue_from(records_folder(continued.absolute()), began_in, home, command.reload_data)
    saved = None
    if saved_config:
        task_inputs.relocate(saved_config, began_in, home)
        saved = validate(Draft(saved_config, "the checkpoint's config"))

    with working_in(home):
        if not stored or draft.has_new_data:
            task_inputs.complete(draft)
        config = validate(draft)
        parse_address(config.train_cfg.pretrain or "")  # one that holds credentials must not be stored
        if config.data.shards:  # what is fitted to the machine must not depend on the ranks either
            placement = replace(placement, ranks=config.data.shards, local_ranks=1, threads=1)
        config = task_inputs.resolve(config, saved, placement)
        if config.train_cfg.amp == AUTO:
            config = with_value(config, "train_cfg.amp", _auto_amp(config, saved, task_inputs, placement))
    if stored and command.asked:
        typed = command.draft()
        task_inputs.relocate(typed.values, here, here)
        command.mention_kept(typed, draft)
    return Setup(
        config=config,
        home=home,
        command=command,
        task_inputs=task_inputs,
        inputs=_inputs_to_store(command, draft, stored),
        changed=changed_values(saved, config) if saved else {},
    )


def follow(command: Command, leaders: Any, run: Path, node_rank: int, fetch: Fetch) -> Setup:
    """Node 0's config, with the settings that this node has its own way."""
    leaders_home = Path(leaders["home"])
    home = leaders_home if not leaders["is_at_home"] and os.path.isdir(leaders_home) else command.folder
    records = records_folder(run.absolute(), node_rank)
    base = Draft(plain_copy(leaders["config"]), "node 0's config", stored=leaders["config"])
    task_inputs = inputs_for(base)
    task_inputs.relocate(base.values, leaders_home, home)
    task_inputs.follow((records, records_folder(run.absolute())), home, leaders["digests"], fetch)

    base_values = dict(flat_config(base.values))
    own = task_inputs.followers_settings(base_values, _settings_of_node(command, base, leaders["asked"], records))
    own = {key: value for key, value in own.items() if value is not None and base_values.get(key) is not None}
    draft = apply_options(base, own)
    task_inputs.relocate(draft.values, command.folder, command.folder)
    with working_in(home):
        config = task_inputs.resolve(validate(draft), None, None)
    inputs = Inputs(values={key: draft.get(key) for key in own})
    return Setup(config=config, home=home, command=command, task_inputs=task_inputs, inputs=inputs, node_rank=node_rank)


def _stored_inputs(run: Path, saved_config: dict[str, Any] | None) -> Inputs | None:
    """Where the run has no file of them, its checkpoint's config serves."""
    try:
        inputs = read_inputs(run)
    except Damaged as fault:
        _log.warning(f"{fault}. Using the checkpoint's config instead.")
        inputs = None
    if inputs is None and saved_config:
        return Inputs(values=plain_copy(saved_config))
    return inputs


def _inputs_to_store(command: Command, draft: Draft, stored: Inputs | None) -> Inputs:
    chosen = [split for split in ("val", "test") if getattr(command.data, split) or draft.sets_source(split)]
    inputs = replace(stored or Inputs(values={}), values=draft.values, chosen_splits=chosen)
    if command.given:
        return replace(inputs, layer=command.given.own, recipes=command.given.recipes)
    return inputs


def _auto_amp(config: RunConfig, saved: RunConfig | None, task_inputs: TaskInputs, placement: Placement) -> str | bool:
    if placement.accelerator.is_host and not config.train_cfg.fast_cpu:
        return False
    if saved:
        return saved.train_cfg.amp

    def build_model() -> Any:
        with asking("Building the task"):
            task = task_inputs.task_maker(config)()
        return model_to_inspect(task)

    precision = placement.accelerator.precision_for(build_model)
    if precision:
        _log.info(f"Computing in {precision}, the fastest type here. For float32, set -o train_cfg.amp=False.")
    return precision or False


def _settings_of_node(command: Command, base: Draft, leader_asked: dict[str, Any], records: Path) -> dict[str, Any]:
    """What all commands say alike is not the node's own: node 0 may have stored another value for it."""
    if command.asked:
        return {key: value for key, value in command.own_settings().items() if value != leader_asked.get(key)}
    leaders = dict(flat_config(base.values))
    for key, value in shared_settings(validate(apply_options(base, command.overrides))).items():
        if value not in (leaders.get(key), AUTO):
            raise ConfigError(f"{key} is {value!r}, and {leaders.get(key)!r} on node 0. Give all the same options.")
    before = {}
    with contextlib.suppress(Damaged):
        before = (read_inputs(records) or Inputs(values={})).values
    asked = own_settings(validate(apply_options(base, command.overrides, command.data)))
    return before | {key: value for key, value in asked.items() if value != leaders.get(key)}
