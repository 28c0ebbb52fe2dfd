from unittest.mock import Mock

from ampcheck.plugin.workers import CaseScheduling

TESTS = ["a.py::runs[t4-fp16]", "a.py::parity[t4-fp16]", "a.py::scaler[t4-fp16]", "test_b.py::test"]


def test_a_check_that_kills_its_worker_is_not_tried_on_the_next(pytester):
    scheduling = CaseScheduling(pytester.parseconfig("--tx=popen"), Mock())
    worker = Mock(shutting_down=False)
    scheduling.add_node(worker)
    scheduling.add_node_collection(worker, TESTS)
    scheduling.schedule()
    worker.send_runtest_some.assert_any_call([0, 1, 2])
    scheduling.mark_test_complete(worker, 0)
    assert scheduling.remove_node(worker) == TESTS[1]
    waiting = [
        t for tests in scheduling.workqueue.values() for t, done in tests.items() if not done
    ]
    assert sorted(waiting) == TESTS[2:]
