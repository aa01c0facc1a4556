/* The ZeroMQ socket at which the router listens for its workers. One thread. */
#pragma once

#include "common/link_dir.h"
#include "common/settings.h"

struct link_socket {
    void *context, *handle, *monitor;
    struct link_dir folder;
    char *endpoint;
    ino_t inode;        /* Of the file that it has bound. */
    bool met_other_key; /* Someone has connected with one. Its owner clears this. */
};

/* `folder` must outlive it. Close it even if this fails. */
bool link_socket_open(struct link_socket *socket, const char *folder, struct error *err);
void link_socket_close(struct link_socket *socket);

/* Listens for the ranks of other hosts too, at --leader. */
bool link_socket_open_to_hosts(struct link_socket *socket, const struct settings *settings,
                               struct error *err);

/* Sleeps until a message or a loss has come, `descriptor` is readable, or the time is up. */
void link_socket_wait(struct link_socket *socket, int descriptor, int milliseconds);

/* The descriptor of a connection that has ended or fallen silent, or -1 if there is no more. */
int link_socket_next_loss(struct link_socket *socket);

/* Listens anew if its file has been removed. Closing the old listener cuts the connections that came
 * through it, so that waits for a time when they are not `in_use`. */
bool link_socket_mend(struct link_socket *socket, bool in_use, struct error *err);
