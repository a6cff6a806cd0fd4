from stoker.scheduling.popularity import Popularity


def test_a_share_survives_a_dip_but_not_a_long_absence():
    popularity, tips = Popularity(), iter(range(10, 10**6))

    def window_with(hot):
        for n in range(popularity.window):
            popularity.observe([1 if n < hot * popularity.window else next(tips), next(tips)], 128)
        return popularity.along([1])[0][1]

    assert [window_with(0.5), window_with(0.4), window_with(0)] == [0.5, 0.5, 0.25]
    assert [window_with(0) for _ in range(5)][-1] == 0
