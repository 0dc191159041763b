from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info

from faceworth.inference.blas_limit import SharedBlasLimit


def get_max_blas_threads():
    return max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")


def test_limit_ends_with_the_last_user_whichever_thread_that_is():
    expected = get_max_blas_threads()
    limit = SharedBlasLimit()
    first = limit.apply()
    second = limit.apply()
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert get_max_blas_threads() == 1
        other_thread.submit(second.__exit__, None, None, None).result()
    assert get_max_blas_threads() == expected
