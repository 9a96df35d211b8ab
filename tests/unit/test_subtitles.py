from hw_plugin.features.speech.formats import srt, vtt

SEGMENTS = [
    {"start": 0.0, "end": 59.9996, "text": " Hello."},
    {"start": 60.0, "end": 61.0, "text": " \n"},
    {"start": 3661.25, "end": 3662.5, "text": " <b>R&D</b>\r\n\r\n1 --> 2"},
]


def test_srt():
    assert srt(SEGMENTS) == (
        "1\n00:00:00,000 --> 00:01:00,000\nHello.\n\n"
        "2\n01:01:01,250 --> 01:01:02,500\n<b>R&D</b> 1 -- > 2\n\n"
    )


def test_vtt():
    assert vtt([]) == "WEBVTT\n\n"
    assert vtt(SEGMENTS) == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nHello.\n\n"
        "01:01:01.250 --> 01:01:02.500\n&lt;b&gt;R&amp;D&lt;/b&gt; 1 --&gt; 2\n\n"
    )
