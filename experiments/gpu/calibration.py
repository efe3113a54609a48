"""Fits a profile of the device."""

from experiments.gpu.target import Target
from testbed.config.settings import Settings
from testbed.cost.profile import write_profile
from testbed.studies.calibration.calibrate import calibrate


def fit_profile(target: Target) -> None:
    profile, _ = calibrate(
        Settings(**target.engine_flags, max_num_batched_tokens=2048, max_num_seqs=256 // target.shrink), []
    )
    write_profile(profile, target.profile)
    errors = profile.held_out["step_ms"]
    print(
        f"Fitted {profile.fitted_to}. On steps left out, the median error "
        f"is {errors['median']:.1%} and the p90 {errors['p90']:.1%}."
    )
