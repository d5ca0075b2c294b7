"""Flower's request handlers, as bases for toolq's, and the options that those read."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flower.api import BaseApiHandler
from flower.api.control import ControlHandler
from flower.views import BaseHandler, tasks, workers
from tornado.options import options
from tornado.web import RequestHandler

if TYPE_CHECKING:

    class Page(RequestHandler):
        """It has Flower's login, its check of origins, and its error pages."""

    class ApiPage(Page): ...

    class ControlPage(ApiPage): ...

    class WorkersPage(Page):
        get: Callable[..., Any]

    class TaskPage(Page):
        get: Callable[..., Any]

    class TasksTable(Page):
        def format_task(self, task: tuple[str, Any]) -> tuple[str, Any]: ...

else:
    Page, ApiPage, ControlPage = BaseHandler, BaseApiHandler, ControlHandler
    WorkersPage, TaskPage, TasksTable = workers.WorkersView, tasks.TaskView, tasks.TasksDataTable


def is_read_only() -> bool:
    return bool(options.read_only)


def has_basic_auth() -> bool:
    return bool(options.basic_auth)


def flag(page: Any, name: str) -> bool:
    return bool(page.get_argument(name, default=False, type=bool))


def knows_worker(page: Any, name: str) -> bool:
    return bool(page.is_worker(name))


async def send_command(page: Any, command: str, *arguments: object, **options: object) -> Any:
    """Runs a method of Celery's `control` in a thread. If Celery's Redis is down, the request ends with 503."""
    return await page.run_blocking(command, "", getattr(page.capp.control, command), *arguments, **options)


def render_broker_page(page: Any, queues: list[dict[str, Any]]) -> None:
    page.render("broker.html", broker_url=page.application.broker_uri, queues=queues)
