from prometheus_client import CollectorRegistry

from stoker.runtime.counter import Counter


def test_every_increase_is_in_the_next_scrape_once():
    registry = CollectorRegistry()
    plain = Counter("plain", "-", registry=registry)
    labelled = Counter("labelled", "-", ["kind"], registry=registry)
    for scrapes in (1, 2):
        plain.inc()
        labelled.labels("a").inc(2)
        labelled.labels(kind="a").inc(0.5)
        assert registry.get_sample_value("plain_total") == scrapes
        assert registry.get_sample_value("labelled_total", {"kind": "a"}) == 2.5 * scrapes


def test_a_removed_series_starts_again_from_zero():
    registry = CollectorRegistry()
    counter = Counter("labelled", "-", ["kind"], registry=registry)
    counter.labels("a").inc(7)
    counter.remove("a")
    assert registry.get_sample_value("labelled_total", {"kind": "a"}) is None
    counter.labels("a").inc()
    assert registry.get_sample_value("labelled_total", {"kind": "a"}) == 1
