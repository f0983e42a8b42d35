"""An application of helpdesk.sh, which knows nothing of pg_trickle. Its arguments are an agent and a word."""

import os
import sys

import django
from django.conf import settings
from django.contrib.postgres.search import SearchQuery, SearchVector
from django.db import connection, models
from django.db.models import Avg, Count, F, FilteredRelation, Q, Sum
from django.db.models.fields.json import KeyTextTransform
from django.db.models.functions import Cast, TruncMonth

DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(DEBUG=True, USE_TZ=True, TIME_ZONE="UTC", DATABASES={"default": DATABASE}, INSTALLED_APPS=[__name__])
django.setup()


def table(name):
    return type("Meta", (), {"app_label": __name__, "db_table": name, "managed": False})


def reference(model, column, **options):
    return models.ForeignKey(model, models.DO_NOTHING, db_column=column, **options)


class Agent(models.Model):
    id = models.UUIDField(primary_key=True)
    name = models.TextField()
    Meta = table("agent")


class Issue(models.Model):
    id = models.UUIDField(primary_key=True)
    owner = reference(Agent, "owner", null=True)
    state = models.TextField()
    subject = models.TextField()
    description = models.TextField()
    fields = models.JSONField()
    Meta = table("issue")


class Message(models.Model):
    id = models.UUIDField(primary_key=True)
    issue = reference(Issue, "issue")
    sent = models.DateTimeField()
    Meta = table("message")


class Bookmark(models.Model):
    issue = reference(Issue, "issue", primary_key=True)
    agent = reference(Agent, "agent")
    read_to = models.DateTimeField(null=True)
    Meta = table("bookmark")


class Meter(models.Model):
    taken = models.DateTimeField(primary_key=True)
    credits = models.IntegerField()
    Meta = table("meter")


def ask(question):
    answer = question()
    print("sent:", connection.queries[-1]["sql"])
    print(answer)


agent, word = sys.argv[1:]
urgency = Cast(KeyTextTransform("urgency", "fields"), models.IntegerField())
ask(lambda: list(Issue.objects.values("state").annotate(issues=Count("*"), urgency=Avg(urgency)).order_by("state")))

own_mark = FilteredRelation("issue__bookmark", condition=Q(issue__bookmark__agent=F("issue__owner")))
unread = Q(mark__read_to__isnull=True) | Q(sent__gt=F("mark__read_to"))
ask(lambda: Message.objects.annotate(mark=own_mark).filter(unread, issue__owner=agent).count())

solvers = Agent.objects.filter(issue__state="solved").annotate(solved=Count("issue"))
ask(lambda: [(best.name, best.solved) for best in solvers.order_by("-solved", "name")[:10]])

months = Meter.objects.annotate(month=TruncMonth("taken")).values("month")
ask(lambda: list(months.annotate(total=Sum("credits")).order_by("month")))

documents = Issue.objects.annotate(terms=SearchVector("subject", "description", config="english"))
ask(lambda: sorted(documents.filter(terms=SearchQuery(word, config="english")).values_list("subject", flat=True)))
