from django.conf import settings
from django.contrib.postgres.functions import RandomUUID
from django.db import models
from django.db.models.functions import Now


class Order(models.Model):
    customer = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    total = models.IntegerField(db_index=True)
    token = models.UUIDField(db_default=RandomUUID())
    made = models.DateTimeField(db_default=Now())
