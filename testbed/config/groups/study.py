"""How a study is priced, repeated, judged and stored."""

from testbed.config.fields import (
    SIMULATED,
    SINGLE_RUNS,
    STUDIES,
    Count,
    Duration,
    Flag,
    Group,
    PathText,
    Texts,
    setting,
)


class StudySettings(Group):
    profile: PathText | None = setting(
        None, "Price steps with this file from `testbed calibrate`.", Flag("Simulator", SIMULATED, metavar="FILE")
    )
    step_time: Duration | None = setting(
        None,
        "Every step takes this long, as in 10ms, and nothing else takes time: for checking by hand.",
        Flag("Simulator", SIMULATED, metavar="TIME"),
    )
    trials: Count = setting(24, "Configurations to try.", Flag("Tuner", ("tune",)), ge=1, le=100_000)
    repeats: Count = setting(
        1,
        "Runs of each configuration, on consecutive seeds, for paired differences with intervals.",
        Flag("Output", SINGLE_RUNS),
        ge=1,
        le=10_000,
    )
    slo: Texts = setting(
        (),
        "A latency limit such as 'p99_e2e<500ms': mean, pNN or max of ttft, itl, tpot or e2e. Repeatable.",
        Flag("Output", STUDIES, metavar="LIMIT"),
    )
    out: PathText | None = setting("runs", "Folder in which runs are stored.", Flag("Output", STUDIES, metavar="DIR"))
