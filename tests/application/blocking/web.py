"""A Django app in one file. It connects and starts a run as it is imported, before any fork."""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import JsonResponse
from django.urls import path

from perdure import Unavailable, sync
from tests.application.blocking.shop import LARGE, Refund, refund

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
)

client = sync.connect()
early = client.start(refund, Refund(cents=1, note=LARGE), id=f"{refund.name}-early")


def answer(**values):
    with connection.cursor() as cursor:  # Django refuses this if an event loop was left running.
        cursor.execute("SELECT 1")
    return JsonResponse({"pid": os.getpid(), **values})


def handle(id):
    return early if id == early.id else client.run(id, state=Refund)


def start(request, id):
    try:
        return answer(id=client.start(refund, Refund(cents=500, note=LARGE), id=id).id)
    except Unavailable as error:
        return answer(error=str(error))


def wait(request, id):
    return answer(request=handle(id).wait(60).approvals[0].id)


def approve(request, id):
    verdict = handle(id).approve(request.GET["request"], by="finance-lead")
    return answer(accepted=verdict.accepted, receipt=handle(id).result(60).receipt)


urlpatterns = [path(f"{view.__name__}/<id>", view) for view in (start, wait, approve)]
application = get_wsgi_application()
