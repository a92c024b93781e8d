from threadpoolctl import ThreadpoolController

from mdjax.system.blas import use_one_blas_thread


def test_limit_holds_in_nested_calls_and_is_then_restored():
    controller = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in controller.info()}

    with controller.limit(limits=2):
        with use_one_blas_thread():
            assert use_one_blas_thread()(get_thread_counts)() <= {1} and get_thread_counts() <= {1}
        assert get_thread_counts() <= {2}
