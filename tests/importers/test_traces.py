import pytest

import partitioner as pt

TRACE = pt.RateTrace((2, 1, 1), (1.5e6, 0, 4e6))


def imported(tmp_path, text, encoding="utf-8"):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    return pt.import_trace(tmp_path / "t")


@pytest.mark.parametrize(
    "text",
    [
        "0 1.5\n2 0\n3 4\n",
        "seconds,Mbit/s\r\n0,1.5\r\n2,0\r\n3,4",
        "Fahrt\n0;1,5\n\n2;0\n3;4",
        '"0","1.5"\n"2","0"\n"3","4"',
        '0,"1,5"\n2,0\n3,4',
        "0, 1.5\n2, 0\n3, 4",
        "0 1,5\n2 0\n3 4",
        "# Anna's 20 Mbit/s link\ntime,throughput\n0,1.5\n2,0\n3,4",
        ",rtt_ms,mbps,time_s,note\n0,9,1.5,0,\n1,9,0,2,tunnel\n2,9,4,3,",
        ";time;rate;\n;0;1,5;\n;2;0;\n;3;4;",
        "duration_s,mbps\n2,1.5\n1,0\n1,4",
        "rate,Duration\n1.5,2\n0,1\n4,1",
        "note,duration_ms,mbps\na,2000,1.5\nb,1000,0\nc,1000,4",
        "time_s,duration_s,mbps\n0,2,1.5\n2,1,0\n3,1,4",
        "time,rate\n0,1.5\n# a tunnel for 1 second\n2,0\n3,4\n# peak 4 Mbit/s",
        "timestamp,latitude,speed,upload\n0,51.9,20,1.5\n2,51.9,20,0\n3,51.9,20,4",
        "time,bandwidth,tput\n0,20,1.5\n2,20,0\n3,20,4",
        "time,speed_kmh,bandwidth_kbit\n0,20,1500\n2,20,0\n3,20,4000",
        "mbit,seconds\n1.5,0\n0,2\n4,3",
        "time,rate\nms,kbps\n0,1500\n2000,0\n3000,4000",
        "timestamp_ms,rate_bps\n1700000000123,1.5e6\n1700000002123,0\n1700000003123,4e6",
    ],
)
def test_two_column_traces(tmp_path, text):
    assert imported(tmp_path, text) == TRACE


@pytest.mark.parametrize(
    ("header", "unit_s", "unit_bps"),
    [
        ("time,Kbits/sec", 1, 1e3),
        ("time,bytes/s", 1, 8),
        ("millis,mbps", 1e-3, 1e6),
        ("Zeit [µs],Durchsatz [MB/s]", 1e-6, 8e6),
        ("t_min,bits_per_second", 60, 1),
        ("Time (ms),Kilobytes per second", 1e-3, 8e3),
        ("time_s,5G uplink (KiB/s)", 1, 8192),
        ("# time_ms kbps", 1e-3, 1e3),
        ("time (msec) rate in Gbit/s", 1e-3, 1e9),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_headers_units_are_used(tmp_path, header, unit_s, unit_bps, encoding):
    trace = imported(tmp_path, f"{header}\n0,2\n5,3\n", encoding)
    assert trace == pt.RateTrace((5 * unit_s, 5 * unit_s), (2 * unit_bps, 3 * unit_bps))


def test_a_first_line_of_0_and_1_can_be_data(tmp_path):
    assert imported(tmp_path, "0,1\n1,2\n2,3") == pt.RateTrace((1, 1, 1), (1e6, 2e6, 3e6))
    assert imported(tmp_path, "time,rate\n0,1\n9,2\n10,3").durations_s == (9, 1, 1)


@pytest.mark.parametrize("header", ["", "ms", "Timestamp", "# A 12 Mbps link", "An LTE drive"])
def test_mahimahi_under_a_header(tmp_path, header):
    assert imported(tmp_path, f"{header}\n1\n2\n").rates_bps == (12e6,)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 1\n0 2", "Line 2 goes back"),
        ("s,mbit\nn/a,1\n1,2\n2,3", "Line 2 is 'n/a'"),
        ("0 1\n1 -2", "negative"),
        ("duration_s,mbps\n0,1\n1,2", "Line 2 has a duration of 0"),
        ("interval_s,mbps\n1,1\n2,2", "does not say what its times are"),
        ("rtt_ms,mbps\n1,1\n2,2", "does not say what its times are"),
        ("duration_ms\n1\n2", "must be Mahimahi's milliseconds"),
        ("0,1\n1700000000,12.5\n1700000001,14\n1700000002,9", "as pandas writes them"),
        ("0,1\n0,12.5\n1,14\n2,9", "as pandas writes them"),
        ("time,rate\n0,1200\n1,900\n# rate in kbps", "Line 4 .* names a unit outside"),
        ("0,12\n# times in ms\n1,9", "Line 2 .* names a unit outside"),
        ("0 0\n1 0", "not all 0"),
        ("5\nx", "Line 2"),
        ("", "is empty"),
        ("time,mbps\n0,1", "fewer than two"),
        ("mbps\n5\n7\n9", "'mbps', but a trace needs one column of times"),
        ("Durchsatz\n5\n7\n9", "heading 'Durchsatz'"),
        ("seconds\n5\n7\n9", "must be Mahimahi's milliseconds"),
        ("mbps\n5,5\n7,1\n9,2", "does not head 2 columns"),
        ("up_mbps,down_mbps\n1,1\n2,2", "needs one column of times"),
        ("time,up_mbps,down_mbps\n1,1,1\n2,2,2", "2 columns that clearly hold a rate"),
        ("time,speed,dl_thp\n1,1,1\n2,2,2", "0 columns that clearly hold a rate"),
        ("time,upload,down_mbps\n1,1,1\n2,2,2", "2 columns that clearly hold a rate"),
        ("0 1800\n1 3400", "too large for seconds and Mbit/s"),
        ("time,mbps\n0,1,5\n1,2,5", "Line 2 is '0,1,5', not a time and a rate"),
        ("time,mbps\n,1\n1,2\n2,2", "Line 2 is ',1', not a time and a rate"),
        ("jiffies,mbps\n0,1\n1,2", "heading 'jiffies'"),
        ("time,packets/s\n0,1\n1,2", "heading 'packets/s'"),
        ("time,bytes\n0,1\n1,2", "heading 'bytes'"),
        ("time,rate (100 kbps)\n0,1\n1,2", "whose unit is not a known one"),
        ("time,MBPS\n0,1\n1,2", "bits or bytes"),
        ("All in kbit/s\ntime,rate\n0,1\n1,2", "Line 1 .* names a unit outside the header"),
        ("1700000000000,1\n1700000001000,2", "too large for seconds"),
        ("0,2000000\n1,3000000", "too large for seconds and Mbit/s"),
        ("0\t1,250\n1\t2,500", "decimals or for thousands"),
    ],
)
def test_bad_traces(tmp_path, text, cause):
    with pytest.raises(pt.PartitionerError, match=cause):
        imported(tmp_path, text)
