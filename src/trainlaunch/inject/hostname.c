/* Preloaded under MPI, which takes containers that share a hostname for one machine. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

int gethostname(char *name, size_t size)
{
    struct utsname system;
    const char *host = getenv("TRAINLAUNCH_LOGIN_HOSTNAME");

    /* A launcher such as horovodrun may have brought this one from another host. */
    if (host == NULL)
        host = getenv("TRAINLAUNCH_HOSTNAME");
    if (host == NULL) {
        if (uname(&system) != 0)
            return -1;
        host = system.nodename;
    }
    if (strlen(host) >= size) {
        errno = ENAMETOOLONG;
        return -1;
    }
    strcpy(name, host);
    return 0;
}
