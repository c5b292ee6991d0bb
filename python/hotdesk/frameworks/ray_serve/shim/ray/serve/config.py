"""`ray.serve.config`: Serve's option classes. Values are checked where they are used."""

import enum

from hotdesk.config.checks import OptionsModel


class AggregationFunction(str, enum.Enum):
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


class ProxyLocation(str, enum.Enum):
    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


class AutoscalingConfig(OptionsModel):
    min_replicas = 1
    initial_replicas = None
    max_replicas = 1
    target_ongoing_requests = 2
    metrics_interval_s = 10.0
    look_back_period_s = 30.0
    smoothing_factor = 1.0
    upscaling_factor = None
    downscaling_factor = None
    upscale_delay_s = 30.0
    downscale_delay_s = 600.0
    downscale_to_zero_delay_s = None
    aggregation_function = AggregationFunction.MEAN


class AutoscalingPolicy(OptionsModel):
    pass


class RequestRouterConfig(OptionsModel):
    pass


class HTTPOptions(OptionsModel):
    host = "127.0.0.1"
    port = 8000
    root_path = ""
    request_timeout_s = None
    keep_alive_timeout_s = 90


class gRPCOptions(OptionsModel):
    port = 9000
    grpc_servicer_functions = ()
    request_timeout_s = None
