"""Reload the model and the item availability when they change. A failed load keeps the previous state."""

import logging
import threading
from collections.abc import Callable

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.artifacts.registry import ModelRegistry, open_model
from distrec.core import prometheus, storage
from distrec.core.errors import InputError
from distrec.core.prometheus import ServerMetrics
from distrec.data import sources
from distrec.inference.recommender import Recommender
from distrec.serving.handler import ModelHandler
from distrec.tasks.loading import load_and_verify_model

logger = logging.getLogger("distrec")
# A model that fails to load is retried after this many polls.
POLLS_PER_RETRY = 15


class ModelReloader:
    def __init__(self, uri: str, availability_uri: str | None, device: str, metrics: ServerMetrics) -> None:
        self.uri, self.device, self.metrics = storage.resolve_uri(uri), device, metrics
        self.availability_uri = availability_uri and storage.resolve_uri(availability_uri)
        self.handler: ModelHandler | None = None
        self._revision: str | None = None
        self._failed_revision: tuple[str | None, int] = (None, 0)
        self._availability_version: object = None
        self._run_metrics_revision: object = None

    def load_initial_model(self, wait: bool) -> None:
        """Load the first model. With `wait`, a registry without a promoted version is not an error."""
        if wait:
            self._try_reload("model", self._reload_model)
        elif ModelRegistry.find(self.uri) is None:
            self._activate_model(open_model(self.uri))
        else:
            self._reload_model()
            if self.handler is None:
                raise InputError(f"{self.uri}: no version has been promoted; pass --wait to start without one")

    def poll_until_stopped(self, poll_seconds: float, stop_event: threading.Event) -> None:
        while not stop_event.wait(poll_seconds):
            self._try_reload("model", self._reload_model)
            self._try_reload("availability", self._reload_availability)
            self._try_reload("metrics", self._reload_run_metrics)

    def _reload_run_metrics(self) -> None:
        revision = storage.get_revision(storage.join(self.uri, prometheus.METRICS_FILE))
        if revision != self._run_metrics_revision:
            self.metrics.last_run.families, self._run_metrics_revision = (
                prometheus.load_saved_metrics(self.uri),
                revision,
            )

    def _try_reload(self, resource: str, reload: Callable[[], None]) -> None:
        try:
            reload()
        except Exception as error:
            self.metrics.load_failures.labels(resource).inc()
            logger.error("Could not load the %s; keeping the previous state: %s", resource, error)

    def _reload_model(self) -> None:
        served = self.handler.model.users.artifact if self.handler else None
        if served:
            # Apply deletions first, so that they take effect even if a new model fails to load.
            served.forgotten_users.refresh_hashes()
        registry = ModelRegistry.find(self.uri)
        if registry is None and served is None and ModelArtifact.find(self.uri):
            self._activate_model(open_model(self.uri))
        pointer = registry and registry.read_pointer()
        self.metrics.promotion_held.set(bool(pointer and pointer.held))
        if not (registry and pointer and pointer.version) or pointer.revision == self._revision:
            return
        if self._failed_revision[0] == pointer.revision and self._failed_revision[1] > 0:
            self._failed_revision = (pointer.revision, self._failed_revision[1] - 1)
            return
        self._failed_revision = (pointer.revision, POLLS_PER_RETRY)
        artifact = registry.open_version(pointer.version)
        if not served or not artifact.has_same_files(served):
            self._activate_model(artifact)
        self._revision = pointer.revision

    def _activate_model(self, artifact: ModelArtifact) -> None:
        # Requests must never wait for the store.
        artifact.forgotten_users.auto_refresh = False
        model, creation_time = (
            load_and_verify_model(artifact, self.device, keep_users=True),
            artifact.get_creation_time(),
        )
        try:
            self._load_availability(model)
        except InputError:
            if self.handler is None or self.handler.available is None:
                raise
            # The availability file is invalid, so reuse the last one that loaded.
            available_ids = self.handler.model.item_ids.filter(self.handler.available).to_pylist()
            self.handler, self._availability_version = (
                ModelHandler(model, model.resolve_availability(available_ids)),
                None,
            )
        self.metrics.model_created_timestamp.clear()
        self.metrics.model_created_timestamp.labels(model.version).set(creation_time)
        logger.info("Serving %s %s", model.manifest["model"], model.version)

    def _reload_availability(self) -> None:
        if self.handler and self.availability_uri and self._get_availability_version() != self._availability_version:
            self._load_availability(self.handler.model)

    def _load_availability(self, model: Recommender) -> None:
        availability_version = self._get_availability_version()
        available = model.resolve_availability(self.availability_uri)
        if self.availability_uri and available is not None and not available.any():
            raise InputError(f"{self.availability_uri}: no item is available, so every list would be empty")
        self.handler, self._availability_version = ModelHandler(model, available), availability_version

    def _get_availability_version(self) -> object:
        return self.availability_uri and sources.get_listing_version(self.availability_uri)
