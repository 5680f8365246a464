#pragma once
#include <sys/socket.h>

#define EXPORTED __attribute__((visibility("default")))

typedef int socket_call(int fd, const struct sockaddr *address, socklen_t size);

/* What the process would call without this library: the C library's, or a wrapper of the user's. */
extern socket_call *_Atomic next_bind, *_Atomic next_connect;

socket_call confined_bind, confined_connect;
