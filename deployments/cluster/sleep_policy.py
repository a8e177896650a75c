"""The autoscaling policy of a model that scales to zero. Serve copies this file into its controller."""

from typing import Any

from ray.serve.autoscaling_policy import replica_queue_length_autoscaling_policy
from ray.serve.config import AutoscalingContext


def scale_to_zero(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve's own policy, except that it drops a wake that no request waits for. Serve adds `downscale_delay_s`.

    Serve's keeps the target while no replica runs. So a model whose first wake had failed would never be tried again,
    since only reaching the target clears the count of failures.
    """
    was_woken = context.last_scale_up_time is not None  # and not started by `initial_replicas`
    if was_woken and not context.current_num_replicas and not context.total_num_requests:
        return 0, {}
    return replica_queue_length_autoscaling_policy(context)
