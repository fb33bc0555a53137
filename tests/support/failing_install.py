"""A Ray runtime environment whose installation fails, as pip's does, on the nodes that have a variable set."""

import json
import os

from ray._private.runtime_env.plugin import RuntimeEnvPlugin
from ray._private.runtime_env.utils import SubprocessCalledProcessError

PLUGIN_NAME = "failing_install"
PIP_ERROR = "ERROR: Could not install packages due to an OSError: [Errno 28] No space left on device"
CLUSTER_ENVIRONMENT = {
    "RAY_RUNTIME_ENV_PLUGINS": json.dumps([{"class": f"{__name__}.FailingInstallPlugin"}]),
    "RUNTIME_ENV_RETRY_TIMES": "1",
    "RUNTIME_ENV_RETRY_INTERVAL_MS": "0",
}
FAILING_NODE_ENVIRONMENT = {"SHOTCALLER_TEST_INSTALL_FAILS": "1"}
# `ray job submit` passes a runtime environment to the driver in this variable.
DRIVER_ENVIRONMENT = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {PLUGIN_NAME: {}}})}


class FailingInstallPlugin(RuntimeEnvPlugin):
    name = PLUGIN_NAME

    async def create(self, uri, runtime_env, context, logger):
        if FAILING_NODE_ENVIRONMENT.items() <= os.environ.items():
            raise SubprocessCalledProcessError(1, ["pip", "install"], output=f"Collecting torch\n{PIP_ERROR}")
        return 0
