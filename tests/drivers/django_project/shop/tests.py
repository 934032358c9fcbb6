from django.contrib.auth.models import User
from django.db import IntegrityError, transaction
from django.test import TestCase, TransactionTestCase

from .models import Order


class RolledBack(TestCase):
    def test_a_savepoint_takes_back_a_duplicate(self):
        User.objects.create(username="ann")
        with self.assertRaises(IntegrityError), transaction.atomic():
            User.objects.create(username="ann")
        self.assertEqual(User.objects.filter(username="ann").count(), 1)


class Committed(TransactionTestCase):
    reset_sequences = True

    def test_orders_get_their_defaults_and_go_with_their_customer(self):
        Order.objects.all().delete()
        customer = User.objects.create(id=50, username="bob")
        Order.objects.bulk_create(Order(customer=customer, total=n) for n in range(500))
        self.assertEqual(len({order.token for order in Order.objects.iterator(chunk_size=100)}), 500)
        customer.delete()
        self.assertFalse(Order.objects.exists())

    def test_a_deferred_foreign_key_fails_the_commit(self):
        with self.assertRaises(IntegrityError), transaction.atomic():
            Order.objects.create(customer_id=999, total=1)
