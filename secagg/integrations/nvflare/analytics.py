"""Streams the records of a `secagg.training.MetricsSender` through NVFlare's analytics."""

import nvflare.client as flare
from nvflare.apis.analytix import AnalyticsDataType, LogWriterName

from ...training import MetricRecord, MetricsReceiver

__all__ = ["NVFlareReceiver"]


class NVFlareReceiver(MetricsReceiver):
    """For a Client API script, after `flare.init()`. Records reach the server in the clear."""

    def save(self, record: MetricRecord) -> None:
        flare.log(
            record.tag,
            record.value,
            AnalyticsDataType[record.type.upper()],
            global_step=record.step,
            writer=LogWriterName.TORCH_TB,
        )
