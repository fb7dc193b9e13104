// Runs a command without the calls that gVisor and old kernels lack. With --no-locks it lacks open-file-description locks too.
//
// usage: missing_calls [--no-locks] COMMAND...
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ADVICE_REMOVE = 9, ADVICE_WIPE_ON_FORK = 18, ADVICE_POPULATE = 23, ADVICE_COLLAPSE = 25, PIDFD_OPEN = 434, FUTEX_WAITV = 449 };

// Makes a call fail whenever these bits of one argument have this value.
static void refuse(unsigned call, unsigned argument, unsigned mask, unsigned value, unsigned error) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (unsigned)offsetof(struct seccomp_data, args) + 8 * argument),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) perror("seccomp"), exit(1);
}

int main(int count, char **arguments) {
    int lacks_locks = count > 2 && !strcmp(arguments[1], "--no-locks");
    refuse(SYS_openat, 2, O_TMPFILE, O_TMPFILE, EOPNOTSUPP);
    refuse(SYS_madvise, 2, ~0u, ADVICE_REMOVE, ENOSYS);
    refuse(SYS_madvise, 2, ~0u, ADVICE_WIPE_ON_FORK, EINVAL);
    refuse(SYS_madvise, 2, ~0u, ADVICE_POPULATE, EINVAL);
    refuse(SYS_madvise, 2, ~0u, ADVICE_COLLAPSE, EINVAL);
    refuse(SYS_fallocate, 1, FALLOC_FL_PUNCH_HOLE, FALLOC_FL_PUNCH_HOLE, EOPNOTSUPP);
    refuse(PIDFD_OPEN, 0, 0, 0, ENOSYS);
    refuse(FUTEX_WAITV, 0, 0, 0, ENOSYS);
    if (lacks_locks) refuse(SYS_fcntl, 1, ~1u, F_OFD_GETLK, EINVAL);
    if (count > 1) execvp(arguments[1 + lacks_locks], arguments + 1 + lacks_locks);
    return perror("missing_calls"), 127;
}
