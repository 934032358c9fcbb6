from django.contrib.postgres.functions import RandomUUID
from django.db import migrations, models
from django.db.models.functions import Now


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_initial"),)
    operations = (
        migrations.AlterField("Order", "id", models.BigAutoField(primary_key=True)),
        migrations.AddField("Order", "token", models.UUIDField(db_default=RandomUUID())),
        migrations.AddField("Order", "made", models.DateTimeField(db_default=Now())),
    )
