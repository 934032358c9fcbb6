from django.conf import settings
from django.db import migrations, models


def add_an_order(apps, _editor):
    customer = apps.get_model("auth", "User").objects.create(username="first")
    apps.get_model("shop", "Order").objects.create(customer=customer, total=1)


class Migration(migrations.Migration):
    dependencies = (("auth", "0012_alter_user_first_name_max_length"),)
    atomic = False
    operations = (
        migrations.CreateModel(
            "Order",
            [
                ("id", models.AutoField(primary_key=True)),
                ("customer", models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)),
                ("total", models.IntegerField(db_index=True)),
            ],
        ),
        migrations.RunPython(add_an_order),
    )
