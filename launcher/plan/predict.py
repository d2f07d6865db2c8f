"""From a config to its plan, at every ZeRO stage."""

from collections.abc import Set

from gacc.launcher.assembly import summary
from gacc.launcher.assembly.optimizer import describe_rules, state_bytes
from gacc.launcher.config import checks
from gacc.launcher.config.schema import Config
from gacc.launcher.engine.spans import describe_keeping
from gacc.launcher.errors import InputError
from gacc.launcher.plan import advice, duration, notes
from gacc.launcher.plan.hardware import Hardware
from gacc.launcher.plan.planner import Planner
from gacc.launcher.plan.records import Plan

ZERO_STAGES = range(4)


def predict(config: Config, hardware: Hardware, read_data: bool = False, given: Set[str] = frozenset()) -> Plan:
    """Plans every ZeRO stage that goes with the config. `given` holds the keys on the command line."""
    checks.check_ranks(config, hardware.ranks, given)
    return assemble(Planner(config, hardware, read_data), config, hardware)


def _refusals(config: Config) -> dict[int, str]:
    """Why some ZeRO stages do not go with the config."""
    refused = {}
    for zero_stage in ZERO_STAGES:
        try:
            checks.check(config.override({"sharding.stage": zero_stage}))
        except InputError as error:
            refused[zero_stage] = str(error).partition(". ")[0]
    return refused


def assemble(planner: Planner, config: Config, hardware: Hardware) -> Plan:
    refused = _refusals(config)
    configs = {number: config.override({"sharding.stage": number}) for number in ZERO_STAGES if number not in refused}
    stages = {number: planner.stage(each, hardware) for number, each in configs.items()}
    hosts = {number: planner.host(each, hardware) for number, each in configs.items()}

    optimizer = planner.plugins.optimizer
    build = planner.build(config, hardware)
    tensors = build.described.whole.tensors
    work = planner.workload(config, hardware)
    pipeline = build.pipeline(config, hardware, work.batching)
    layout = planner.layouts(config, hardware)[0]
    traces = planner.traces(config, hardware)
    why_guessed = traces if isinstance(traces, str) else None
    kept = describe_keeping(config.sharding.keep_gathered) if layout.shards else ""
    group_size = config.group_size(hardware.ranks, hardware.per_node)
    job = planner.circumstances(config, hardware, frozenset())
    cost = duration.Model(build.flops_per_token, build.described.parameters, build.teacher_flops)
    return Plan(
        hardware=hardware,
        batch=work.batching,
        pipeline_stages=config.pipeline.stages,
        parameters=build.described.parameters,
        checkpoint=state_bytes(optimizer, tensors, config.ema) + build.untrained_saved,
        zero_stage=config.sharding.stage,
        keep_gathered=config.sharding.keep_gathered,
        stages=stages,
        hosts=hosts,
        builds_whole=not build.host.defers,
        duration=duration.estimate(config, hardware, work, planner.task, cost, planner.data.samples),
        refused=refused,
        counts_activations=why_guessed is None,
        lines={
            **planner.data.lines,
            **summary.of_parameters(build.described),
            **build.lora_lines,
            **planner.batch_lines(config, hardware),
            **build.described.dropout_lines,
            **build.parallel_lines,
            "sharding": f"stage {config.sharding.stage}, in groups of {group_size}{kept}",
            **pipeline.summary,
            **describe_rules(optimizer, tensors),
        },
        advice=list(advice.on_fitting(config, hardware, job, stages, hosts)),
        notes=[
            *planner.data.notes,
            *notes.on_branch(config, planner.data.resumed),
            *notes.on_nodes(config, hardware.ranks, hardware.per_node),
            *notes.on_figures(pipeline.stages[0], layout, work.batching, why_guessed),
            *build.host.notes(hardware, stages[config.sharding.stage], planner.saved_bytes(config, hardware)),
        ],
    )
