import json

from tools.python.minutes import table

REPORT = """<testsuites><testsuite>
<testcase classname="a.tests.test_quick" name="x" time="6"/>
<testcase classname="a.tests.test_slow" name="x" time="30"/>
<testcase classname="a.tests.test_slow.TestClass" name="y" time="60"/>
</testsuite></testsuites>"""


def result(label, **fields):
    return json.dumps({"id": {"testResult": {"label": label}}, "testResult": fields})


def test_it_ranks_the_suites_that_ran_and_names_their_slowest_files(tmp_path):
    report, events = tmp_path / "a report.xml", tmp_path / "events"
    report.write_text(REPORT)
    outputs = [
        {"name": "test.log", "uri": "file:///"},
        {"name": "test.xml", "uri": report.as_uri()},
    ]
    lines = [
        json.dumps({"id": {"started": {}}}),
        result("//b:test_alone", testAttemptDuration="12s"),
        result("//a:together", testAttemptDuration="102.500s", testActionOutput=outputs),
        result("//c:together", testAttemptDuration="900s", cachedLocally=True),
    ]
    events.write_text("\n".join(lines))
    assert [" ".join(line.split()) for line in table("tests", 120, events)] == [
        "2.0 tests 2 targets ran, 1 were cached",
        "1.7 //a test_slow 1.5, test_quick 0.1",
        "0.2 //b",
    ]
