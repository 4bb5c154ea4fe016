"""The tests that cannot run on Windows, by a part of their name, under the reason."""

ON_WINDOWS = {
    "Windows does not fork": [
        "forked",
        "test_processes_store_evict_and_clear_at_once",
        "test_lambdas_local_classes_and_a_script_without_a_main_guard_run",
    ],
    "its workers need a local class or a lambda, which only a fork hands over": [
        "test_streams_interleave_as_in_pytorch[False-2]",
        "test_streams_interleave_as_in_pytorch[True-2]",
        "test_an_error_in_a_sample_keeps_its_type_and_the_epoch_goes_on[2]",
        "test_an_error_that_cannot_be_pickled_still_arrives",
        "test_a_worker_that_dies_or_stalls_is_reported",
        "test_workers_last_as_long_as_they_are_wanted",
        "test_workers_end_when_the_main_process_dies",
        "test_a_run_resumes_exactly_from_any_point[stream]",
    ],
    "it spawns workers anew for each batch, which takes minutes": [
        f"test_a_run_resumes_exactly_from_any_point[{kind}workers]"
        for kind in ("", "seeded ", "persistent seeded ")
    ],
    "it needs the permission bits, links or named pipes of Unix": [
        "test_only_its_user_can_reach_it_whatever_the_umask",
        "test_the_folder_around_it_may_be_shared",
        "test_a_folder_that_others_could_have_filled_is_left_alone",
        "test_a_cache_that_is_not_private_is_an_error",
        "test_saving_keeps_permissions_and_links",
        "test_a_pipe_is_written_through_and_not_replaced",
    ],
    "Windows cannot limit the size of files": [
        "test_a_disk_that_fills_up_costs_only_a_build",
        "test_a_full_disk_leaves_the_old_file_and_nothing_else",
        "test_a_killed_save_leaves_the_old_file_and_the_next_one_tidies_up",
    ],
    "Windows cannot replace a file that is open": ["test_an_open_cache_outlives_its_replacement"],
    "several ranks need Linux or macOS": [
        "tests/fabric/test_ranks.py",
        "test_open_mpi_is_told_to_leave_a_rank_its_cores",
        "test_fabric_checkpoints_of_two_ranks_resume",
    ],
}
