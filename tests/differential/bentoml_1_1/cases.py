"""The last BentoML that had only the runners API."""

import bentomls
from differential import Suite
from differential.bentoml import runners

SUITE = Suite(
    requirements=["bentoml==1.1.11"],
    packages=bentomls.old_packages,
    env={"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": "bentoml_home"},
    runs={"runners": runners.RUN},
    on_purpose=runners.ON_PURPOSE,
)
