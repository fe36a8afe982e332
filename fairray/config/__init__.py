"""The job's schema and its loading."""

from fairray.config.fields import INTERSECTION
from fairray.config.loading import (
    BUILT_IN_DATA,
    JobSource,
    Overrides,
    as_job,
    dump_job,
    dump_stated_keys,
    flatten,
    job_differences,
    load_job,
    override_job,
    portable_job,
    settings_that_matter,
    without_password,
)
from fairray.config.schema import FORMAT_VERSION, Job

__all__ = [
    "BUILT_IN_DATA",
    "FORMAT_VERSION",
    "INTERSECTION",
    "Job",
    "JobSource",
    "Overrides",
    "as_job",
    "dump_job",
    "dump_stated_keys",
    "flatten",
    "job_differences",
    "load_job",
    "override_job",
    "portable_job",
    "settings_that_matter",
    "without_password",
]
