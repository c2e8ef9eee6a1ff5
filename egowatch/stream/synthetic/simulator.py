"""Simulates the accounts, their payments and the fraud among them."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.events import TIME_TYPE

FraudType = Literal["cycle", "mule", "takeover"]
IntArray = NDArray[np.int64]

FRAUD_TYPES: tuple[FraudType | None, ...] = (None, "cycle", "mule", "takeover")
NO_FRAUD, CYCLE, MULE, TAKEOVER = range(4)  # fraud codes: indices into FRAUD_TYPES
_PURCHASE, _TRANSFER, _WAGE = range(3)  # payment types
_CATEGORIES = ("groceries", "dining", "transport", "retail", "travel", "transfer", "wages")
_MEDIAN_AMOUNTS = np.array([38, 24, 12, 55, 190, 70, 1400])  # by category
_CHANNELS = ("card", "app", "web", "phone")
_CHANNEL_CDF = np.array([[0.7, 0.85, 0.995], [0, 0.75, 0.98], [0, 0, 1]])  # by payment type
_START_SECONDS = np.datetime64("2025-01-01", "s").astype(np.int64)
HOUR, DAY = 3_600, 86_400
_FRIEND_COUNT = 12


class PaymentSimulator:
    """Account indices cover the customers first, then the merchants, then the employers.

    Times are in seconds from the start of the stream.
    """

    def __init__(self, rng: np.random.Generator, account_count: int, day_count: int) -> None:
        self.rng, self.account_count, self.day_count = rng, account_count, day_count
        self.merchant_count = account_count // 16
        self.employer_count = max(1, account_count // 100)
        self.customer_count = account_count - self.merchant_count - self.employer_count
        self.activity_weights = rng.gamma(2.0, size=self.customer_count)
        self.log_amount_scales = rng.normal(0, 0.3, account_count)
        self.merchant_categories = rng.choice(5, account_count, p=[0.3, 0.25, 0.15, 0.25, 0.05])
        self.payments: list[IntArray] = []
        """Arrays with the rows src, dst, ts, payment type and fraud code."""
        self.fraud_records: list[IntArray] = []
        """Arrays with the rows account, ts and fraud code."""

    def add_normal_payments(self) -> None:
        self._add_purchases()
        self._add_transfers()
        # Split bills are a legitimate fan-in, and wages a legitimate fan-out.
        self._add_split_bills()
        self._add_wages()

    def inject_cycles(self) -> None:
        """Add cycles of three to five unrelated customers, each traversed two to four times."""
        rng, customer_count = self.rng, self.customer_count
        cycle_count = self._compute_total_count(0.00025)
        lengths, repeat_counts = rng.integers(3, 6, cycle_count), rng.integers(2, 5, cycle_count)
        cycles, hops = _expand_groups(lengths * repeat_counts)
        first_members = rng.integers(customer_count, size=cycle_count)
        strides = rng.integers(customer_count // 10, customer_count // 5, cycle_count)
        src, dst = (
            (first_members[cycles] + (hops + step) % lengths[cycles] * strides[cycles])
            % customer_count
            for step in (0, 1)
        )
        start_times = self._sample_fraud_start_times(cycle_count)
        ts = start_times[cycles] + ((hops + rng.random(len(hops))) * 2_400).astype(int)
        self._append_payments(src, dst, ts, _TRANSFER, CYCLE, fraud_accounts=src)

    def inject_mules(self) -> None:
        """Add mules, which unrelated customers pay and which then pay a few cash-out accounts."""
        rng = self.rng
        mules = rng.integers(self.customer_count, size=self._compute_total_count(0.0003))
        start_times = self._sample_fraud_start_times(len(mules))

        mule_indices, _ = _expand_groups(rng.integers(5, 13, len(mules)))
        ts = start_times[mule_indices] + rng.integers(7 * HOUR, size=len(mule_indices))
        payees = mules[mule_indices]
        payers = self._sample_non_friends(payees)
        self._append_payments(payers, payees, ts, _TRANSFER, MULE, fraud_accounts=payees)

        mule_indices, _ = _expand_groups(rng.integers(2, 4, len(mules)))
        cash_outs = self._sample_non_friends(mules[mule_indices])
        pair_indices, _ = _expand_groups(rng.integers(1, 4, len(mule_indices)))
        mule_indices, cash_outs = mule_indices[pair_indices], cash_outs[pair_indices]
        ts = start_times[mule_indices] + rng.integers(7 * HOUR, 10 * HOUR, len(mule_indices))
        payers = mules[mule_indices]
        self._append_payments(payers, cash_outs, ts, _TRANSFER, MULE, fraud_accounts=cash_outs)

    def inject_takeovers(self) -> None:
        """Mark as takeovers some purchases by customers who are in no other fraud."""
        purchases = self.payments[0]
        src, _, ts, _, fraud_codes = purchases
        candidates = np.flatnonzero(~np.isin(src, np.concatenate(self.fraud_records, axis=1)[0]))
        selected = self.rng.permutation(candidates)[: self._compute_total_count(0.0005)]
        fraud_codes[selected] = TAKEOVER
        self.fraud_records.append(np.stack([src[selected], ts[selected], fraud_codes[selected]]))

    def get_sorted_payments(self) -> IntArray:
        payments = np.concatenate(self.payments, axis=1)
        return payments[:, np.argsort(payments[2], kind="stable")]

    def generate_edge_features(
        self, dst: IntArray, payment_types: IntArray, fraud_codes: IntArray
    ) -> dict[str, pa.Array]:
        rng = self.rng
        categories = np.where(
            payment_types == _PURCHASE, self.merchant_categories[dst], 4 + payment_types
        )
        sigmas = np.where(payment_types == _WAGE, 0.15, 0.6)
        amounts = _MEDIAN_AMOUNTS[categories] * rng.lognormal(self.log_amount_scales[dst], sigmas)
        channels = (rng.random((len(dst), 1)) >= _CHANNEL_CDF[payment_types]).sum(axis=1)
        is_travel = categories == _CATEGORIES.index("travel")
        distances = rng.lognormal(np.where(is_travel, 4.0, 1.5), 0.9)
        is_takeover = fraud_codes == TAKEOVER
        amounts[is_takeover] *= rng.uniform(15, 80, is_takeover.sum())
        distances[is_takeover] = rng.lognormal(7.5, 0.7, is_takeover.sum())
        channels[is_takeover] = rng.integers(2, 4, is_takeover.sum())
        return {
            "amount": pa.array(amounts.round(2)),
            "km_from_home": pa.array(distances.round(1)),
            "category": pa.array(_CATEGORIES).take(categories),
            "channel": pa.array(_CHANNELS).take(channels),
        }

    def generate_nodes(
        self, account_ids: pa.Array, src: IntArray, dst: IntArray, ts: IntArray
    ) -> dict[str, pa.Array]:
        """Return one node event per account, at the time of its first payment."""
        accounts, first_indices = np.unique(np.stack([src, dst], axis=1), return_index=True)
        accounts, first_indices = accounts[np.argsort(first_indices)], np.sort(first_indices)
        kind_boundaries = [self.customer_count, self.customer_count + self.merchant_count]
        kinds = np.searchsorted(kind_boundaries, accounts, "right")
        credit_limits = 3_000 * np.exp(2 * self.log_amount_scales[accounts])
        return {
            "id": account_ids.take(accounts),
            "ts": to_timestamps(ts[first_indices // 2]),
            "kind": pa.array(["customer", "merchant", "employer"]).take(kinds),
            "age_days": pa.array(self.rng.gamma(2, 500, len(accounts)).round()),
            "credit_limit": pa.array(credit_limits.round(-2)),
            "verified": pa.array(self.rng.random(len(accounts)) < 0.85),
        }

    def generate_labels(
        self, account_ids: pa.Array, endpoints: IntArray, ts: IntArray
    ) -> dict[str, pa.Array]:
        """Label 90% of the (account, day) pairs with fraud and 20% of the others, with a delay.

        `endpoints` includes payees, or no model would learn that a merchant's fan-in is normal.
        """
        rng = self.rng
        fraud_accounts, fraud_times, _ = np.concatenate(self.fraud_records, axis=1)
        fraud_keys, first_indices = np.unique(
            fraud_accounts * self.day_count + fraud_times // DAY, return_index=True
        )
        positives = first_indices[rng.random(len(first_indices)) < 0.9]
        all_keys, first_indices = np.unique(
            endpoints * self.day_count + ts // DAY, return_index=True
        )
        is_sampled = rng.random(len(first_indices)) < 0.2
        negatives = first_indices[is_sampled & ~np.isin(all_keys, fraud_keys)]
        accounts = np.concatenate([fraud_accounts[positives], endpoints[negatives]])
        label_times = np.concatenate([fraud_times[positives], ts[negatives]])
        order = np.argsort(label_times, kind="stable")
        delays = rng.integers(DAY, 5 * DAY, len(label_times))
        return {
            "id": account_ids.take(accounts[order]),
            "ts": to_timestamps(label_times[order]),
            "label": pa.array((order < len(positives)).astype(np.int8)),
            "known_at": to_timestamps(label_times[order] + delays),
        }

    def _add_purchases(self) -> None:
        buyers = self._sample_customers(self._compute_total_count(0.125))
        popularity = 1 / np.arange(3, self.merchant_count + 3)
        preferred_merchants = self.rng.choice(
            self.merchant_count, (self.customer_count, 8), p=popularity / popularity.sum()
        )
        preference_ranks = np.minimum(self.rng.geometric(0.4, len(buyers)), 8) - 1
        merchants = self.customer_count + preferred_merchants[buyers, preference_ranks]
        self._append_payments(buyers, merchants, self._sample_times(len(buyers)), _PURCHASE)

    def _add_transfers(self) -> None:
        payers = self._sample_customers(self._compute_total_count(0.04))
        to_non_friend = self.rng.random(len(payers)) < 0.15
        payees = np.where(
            to_non_friend, self._sample_non_friends(payers), self._sample_friends(payers)
        )
        self._append_payments(payers, payees, self._sample_times(len(payers)), _TRANSFER)

    def _add_split_bills(self) -> None:
        payees = self._sample_customers(self._compute_total_count(0.003))
        bills = np.repeat(np.arange(len(payees)), self.rng.integers(2, 7, len(payees)))
        ts = self._sample_times(len(payees))[bills] + self.rng.integers(0, 6 * HOUR, len(bills))
        self._append_payments(self._sample_friends(payees[bills]), payees[bills], ts, _TRANSFER)

    def _add_wages(self) -> None:
        rng = self.rng
        employees = np.flatnonzero(rng.random(self.customer_count) < 0.6)
        employers = rng.integers(self.employer_count, size=len(employees))
        pay_times = rng.integers(30, size=self.employer_count)[employers] * DAY + 6 * HOUR
        for month_start_day in range(0, self.day_count, 30):
            ts = pay_times + month_start_day * DAY + rng.integers(HOUR, size=len(employees))
            self._append_payments(self.account_count - 1 - employers, employees, ts, _WAGE)

    def _append_payments(
        self,
        src: IntArray,
        dst: IntArray,
        ts: IntArray,
        payment_type: int,
        fraud_code: int = NO_FRAUD,
        fraud_accounts: IntArray | None = None,
    ) -> None:
        """Record the payments whose `ts` is before the end of the stream."""
        fraud_codes, in_range = np.full(len(ts), fraud_code), ts < self.day_count * DAY
        self.payments.append(
            np.stack([src, dst, ts, np.full(len(ts), payment_type), fraud_codes])[:, in_range]
        )
        if fraud_accounts is not None:
            self.fraud_records.append(np.stack([fraud_accounts, ts, fraud_codes])[:, in_range])

    def _compute_total_count(self, rate_per_account_day: float) -> int:
        """Return the count for the entire stream, which is at least 1."""
        return max(1, round(rate_per_account_day * self.account_count * self.day_count))

    def _sample_customers(self, sample_size: int) -> IntArray:
        probabilities = self.activity_weights / self.activity_weights.sum()
        return self.rng.choice(self.customer_count, sample_size, p=probabilities)

    def _sample_friends(self, customers: IntArray) -> IntArray:
        """A customer's friends are the `_FRIEND_COUNT` customers with the nearest indices."""
        distances = self.rng.integers(1, _FRIEND_COUNT // 2 + 1, len(customers))
        offsets = distances * self.rng.choice([-1, 1], len(customers))
        return np.asarray((customers + offsets) % self.customer_count)

    def _sample_non_friends(self, customers: IntArray) -> IntArray:
        max_offset = self.customer_count - _FRIEND_COUNT
        offsets = self.rng.integers(_FRIEND_COUNT, max_offset, len(customers))
        return (customers + offsets) % self.customer_count

    def _sample_times(self, sample_size: int) -> IntArray:
        times_of_day = self.rng.normal(14 * HOUR, 4 * HOUR, sample_size).astype(np.int64) % DAY
        return np.asarray(self.rng.integers(self.day_count, size=sample_size) * DAY + times_of_day)

    def _sample_fraud_start_times(self, sample_size: int) -> IntArray:
        """Return morning times, stratified over the stream so that every segment has fraud."""
        strata = np.arange(sample_size) + self.rng.random(sample_size)
        days = (strata * self.day_count / sample_size).astype(np.int64)
        return days * DAY + self.rng.integers(7 * HOUR, 12 * HOUR, sample_size)


def _expand_groups(group_sizes: IntArray) -> tuple[IntArray, IntArray]:
    """For consecutive groups of `group_sizes` items, return each item's group and index in it."""
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    return groups, np.arange(len(groups)) - (np.cumsum(group_sizes) - group_sizes)[groups]


def format_ids(prefix: str, indices: IntArray) -> pa.Array:
    digits = pc.ascii_lpad(pa.array(indices).cast(pa.string()), 5, "0")
    return pc.binary_join_element_wise(prefix, digits, "")


def to_timestamps(seconds: IntArray) -> pa.Array:
    return pa.array((_START_SECONDS + seconds) * 1_000_000, TIME_TYPE)
