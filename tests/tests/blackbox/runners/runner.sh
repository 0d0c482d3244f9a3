#!/bin/sh
# A fake of GitHub's runner program: takes one job, runs it between the hooks, and exits.
broker() {
    curl -fsS -H "Authorization: $ACTIONS_RUNNER_INPUT_JITCONFIG" --data-binary @- "http://broker.test/broker/$1"
}

job=
until [ -n "$job" ]; do job=$(broker take </dev/null) || exit 1; done
export GITHUB_REPOSITORY=me/app GITHUB_RUN_ID="${job%% *}"
log=$(
    exec 2>&1
    bash -e "$ACTIONS_RUNNER_HOOK_JOB_STARTED"
    sh -c "${job#* }"
    bash -e "$ACTIONS_RUNNER_HOOK_JOB_COMPLETED"
)
echo "$log" | broker "done"
