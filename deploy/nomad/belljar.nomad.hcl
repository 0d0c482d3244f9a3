# nomad job run -var results=/mnt/results belljar.nomad.hcl
# nomad job dispatch belljar job.toml

variable "results" {
  description = "A directory that every client has mounted"
  type        = string
}

variable "belljar" {
  description = "The program on the clients"
  default     = "/usr/bin/belljar"
}

variable "user" {
  description = "Who runs it there. A job's file can run programs as this user"
  default     = "belljar"
}

variable "memory" {
  description = "In MiB: the memory of a job's guest, and 512 more"
  default     = 2560
}

variable "cpu" {
  description = "In MHz"
  default     = 2000
}

job "belljar" {
  type = "batch"

  parameterized {
    payload = "required"
  }

  group "job" {
    # The task fails only if belljar itself fails. Retry on another client, not on this one.
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      attempts       = 3
      interval       = "24h"
      delay          = "10s"
      delay_function = "constant"
      unlimited      = false
    }

    task "belljar" {
      # belljar provides the isolation. It needs /dev/kvm and the client's cache of kernels and
      # images.
      driver       = "raw_exec"
      user         = var.user
      kill_timeout = "30s"

      config {
        command = "/bin/sh"
        args    = ["local/run.sh"]
      }

      env {
        BELLJAR = var.belljar
        RESULTS = var.results
      }

      dispatch_payload {
        file = "job.toml"
      }

      template {
        destination = "local/run.sh"
        data        = <<-END
          results="$RESULTS/$(basename "$NOMAD_JOB_ID")"
          "$BELLJAR" job local/job.toml --out "$results/$NOMAD_ALLOC_ID" &
          job=$!
          trap 'kill -TERM $job; wait $job; exit 1' INT TERM
          wait $job
          grep -Eqs '^  "status": "(succeeded|failed|timed_out)"' "$results/$NOMAD_ALLOC_ID/result.json" || exit 1
          # A client that only lost its connection also finishes its attempt. The first link wins.
          ln -sT "$NOMAD_ALLOC_ID" "$results/result" || test -L "$results/result"
        END
      }

      resources {
        cpu    = var.cpu
        memory = var.memory
      }
    }
  }
}
