"""An OpenTelemetry span for each load."""

import logging
from traceback import format_exception

from opentelemetry import context, trace

from asyncguard._core.context.transactions import Borrowed
from asyncguard._core.stats.tracing import Result, Subject
from asyncguard._secrets import masked_text

logger = logging.getLogger("asyncguard")


def start_span(tracer: trace.Tracer, subject: Subject) -> "LoadSpan | None":
    attributes = {
        f"asyncguard.{name}": value for name, value in subject._asdict().items() if value is not None
    }
    parent, links = None, []
    # A job runs in the context where it was declared. Its reloads must not add to that trace for days.
    if subject.cause == "refresh" and _has_ended(current := trace.get_current_span()):
        parent, links = (
            trace.set_span_in_context(trace.INVALID_SPAN),
            [trace.Link(current.get_span_context())],
        )
    try:
        span = tracer.start_span(f"load {subject.loader}", parent, attributes=attributes, links=links)
    except Exception:  # from the application's sampler or span processor
        logger.exception("The span of a load of %s could not be started", subject.loader)
        return None
    # With no tracer provider it is a dummy, which must not hide the caller's span from the loader.
    return LoadSpan(span) if span.get_span_context().is_valid else None


class LoadSpan:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._raised: Exception | None = None
        self._has_ended = False
        self._token = context.attach(trace.set_span_in_context(span))

    def leave(self, error: BaseException | None) -> None:
        context.detach(self._token)
        if isinstance(error, Exception) and not self._has_ended:
            self._raised = error

    def end(self, outcome: Result, error: Exception | None) -> None:
        # What a page's app has raised says more than the error that its waiters get, if they get any.
        error, self._raised, self._has_ended = self._raised or error, None, True
        if isinstance(error, Borrowed):  # the load starts again, in its caller's task
            outcome = "cancelled"
        elif error is not None and outcome != "absent":
            outcome = "error"
        try:
            self._span.set_attribute("asyncguard.outcome", outcome)
            if outcome == "error" and error is not None:
                self._span.set_attribute("error.type", type(error).__qualname__)
                self._span.set_status(trace.StatusCode.ERROR)
                texts = {
                    "exception.message": str(error),
                    "exception.stacktrace": "".join(format_exception(error)),
                }
                self._span.record_exception(error, {name: masked_text(text) for name, text in texts.items()})
            self._span.end()
        except Exception:  # the load has yet to release its lock and its waiters
            logger.exception("The span of a load could not be ended")


def _has_ended(span: trace.Span) -> bool:
    ids = span.get_span_context()
    return ids.trace_flags.sampled and not ids.is_remote and not span.is_recording()
