from stoker.scheduling.bucket import Bucket


def test_a_bucket_holds_a_minutes_allowance_and_remembers_debt():
    bucket = Bucket(per_minute=60)
    bucket.spend(59, now=1000)
    assert bucket.wait(1000) == 0
    bucket.spend(31, now=1000)
    assert [bucket.wait(now) for now in (1000, 1030, 1031)] == [31, 1, 0]
    bucket.spend(-1000, now=1031)
    bucket.spend(60, now=1031)
    assert bucket.wait(1031) == 1
