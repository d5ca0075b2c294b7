"""Celery's result backend, changed so that it never overwrites the outcome of a toolq call.

Stock Celery lets any worker store REVOKED or FAILURE for any id. In toolq, only the scripts that end a call write its
outcome. This backend writes only the outcomes of workflow steps that were never sent, because an earlier one failed.
"""

from typing import Any

from celery.backends.redis import RedisBackend, SentinelBackend
from redis.backoff import ConstantBackoff
from redis.exceptions import ResponseError
from redis.retry import Retry

from toolq_broker.redis import scripts


class ResultBackend(RedisBackend):
    def _set(self: Any, key: bytes, value: str, expires: int | None = None) -> None:
        options = self.app.conf.result_backend_transport_options
        if not options["has_calls"]:  # a call's outcome is copied here before its continuation is sent
            if self.client.set(key, value, ex=int(expires or self.expires), nx=True):
                self.client.publish(key, value)
            return
        request = {"name": scripts.as_text(key), "outcome": value, "life_s": int(expires or self.expires)}
        script = scripts.build("celery/store_unsent", options["global_keyprefix"])
        try:
            [reply] = self.client.eval(script.source, 0, scripts.encode([request]))
            if isinstance(reply, ResponseError):
                raise reply
        except ResponseError as error:
            raise type(error)(script.locate(str(error))) from None

    def on_task_call(self, producer: object, task_id: str) -> None:
        """Nothing here waits for the tasks that it sends, so it doesn't subscribe to them."""

    def add_pending_result(self, result: Any, weak: bool = False, start_drainer: bool = True) -> Any:
        return result


class FollowingBackend(SentinelBackend):
    """Celery's own backend for Sentinel, with connections that follow its switch."""

    connection_class_ssl = RedisBackend.connection_class_ssl

    def _get_pool(self: Any, **options: Any) -> Any:
        del options["hosts"]
        retry = Retry(ConstantBackoff(0.1), 3)  # a switch cuts a read short
        return self.app.follower.make_pool(**options, retry=retry)


class SentinelResultBackend(ResultBackend, FollowingBackend):
    """`ResultBackend`, for a Redis that is found through Sentinel."""
