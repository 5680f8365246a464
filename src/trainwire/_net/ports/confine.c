/* Stands in for bind() and connect(), under rules that are separated by spaces:
 *
 *   ADDRESS,LOW,HIGH           a TCP socket bound to ADDRESS and port 0 gets a port from LOW to HIGH
 *   ADDRESS,LOW,HIGH,OUTSIDE   a TCP connection to ADDRESS, at such a port, goes to OUTSIDE instead
 *   ADDRESS,LOW,HIGH,@NAME     such a connection goes to the port of ADDRESS at which a tunnel to that port begins,
 *                              as the agent at the abstract Unix socket NAME says; ADDRESS is IPv4
 *
 * Any other call passes unchanged. Neither function locks or allocates, so both are safe in threads and after a fork.
 */
#define _GNU_SOURCE
#include "confine.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define RULES_VARIABLE "TRAINWIRE_PORT_RULES"
#define IPV4_OFFSET 12 /* IPv4 is held as ::ffff:a.b.c.d, which is also how dual-stack sockets spell it */
#define AGENT_TIMEOUT_S 90 /* it may have to log in again */

struct rule {
    struct in6_addr address, outside;
    unsigned low, high; /* a zero `low` ends the list */
    bool is_detour;
    char agent[INET6_ADDRSTRLEN]; /* empty but for a tunnel */
};

union endpoint {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

socket_call *_Atomic next_bind, *_Atomic next_connect;
static const struct rule *_Atomic rules;

static struct in6_addr from_ipv4(struct in_addr ip) {
    struct in6_addr mapped = {.s6_addr = {[10] = 0xff, [11] = 0xff}};
    memcpy(mapped.s6_addr + IPV4_OFFSET, &ip, sizeof ip);
    return mapped;
}

static bool parse_ip(const char *text, struct in6_addr *ip) {
    struct in_addr v4;
    if (inet_pton(AF_INET, text, &v4) != 1) return inet_pton(AF_INET6, text, ip) == 1;
    *ip = from_ipv4(v4);
    return true;
}

static bool parse_rule(const char *text, struct rule *rule) {
    char address[INET6_ADDRSTRLEN], outside[INET6_ADDRSTRLEN];
    int fields = sscanf(text, "%45[^,],%5u,%5u,%45s", address, &rule->low, &rule->high, outside);
    rule->is_detour = fields == 4;
    if (rule->is_detour && outside[0] == '@') strcpy(rule->agent, outside + 1);
    return fields >= 3 && 0 < rule->low && rule->low <= rule->high && rule->high <= 0xffff &&
           parse_ip(address, &rule->address) && (!rule->is_detour || rule->agent[0] || parse_ip(outside, &rule->outside));
}

/* Returns false, and changes nothing, if the text is malformed. */
EXPORTED bool trainwire_set_rules(const char *text) {
    size_t most = 1;
    for (const char *at = text; *at; at++) most += *at == ' ';
    struct rule *parsed = calloc(most + 1, sizeof *parsed), *rule = parsed;
    char *copy = strdup(text), *rest = copy, *word;
    bool is_valid = parsed && copy;
    while (is_valid && (word = strsep(&rest, " "))) is_valid = !*word || parse_rule(word, rule++);
    free(copy);
    if (is_valid) rules = parsed; /* the old ones are never freed: another thread may be reading them */
    else free(parsed);
    return is_valid;
}

/* Read once, because getenv() is not safe while another thread sets a variable. */
__attribute__((constructor)) static void start(void) {
    next_bind = (socket_call *)dlsym(RTLD_NEXT, "bind");
    next_connect = (socket_call *)dlsym(RTLD_NEXT, "connect");
    const char *text = getenv(RULES_VARIABLE);
    if (text && !trainwire_set_rules(text)) dprintf(STDERR_FILENO, "trainwire: " RULES_VARIABLE " is malformed\n");
}

/* -1 where the socket has no such option. */
static int get_option(int fd, int level, int name) {
    int value, saved = errno;
    socklen_t size = sizeof value;
    if (getsockopt(fd, level, name, &value, &size)) value = -1;
    errno = saved;
    return value;
}

static void set_option(int fd, int name, int value) {
    int saved = errno;
    setsockopt(fd, SOL_SOCKET, name, &value, sizeof value);
    errno = saved;
}

static in_port_t *port_of(union endpoint *endpoint) {
    return endpoint->any.sa_family == AF_INET ? &endpoint->v4.sin_port : &endpoint->v6.sin6_port;
}

/* The rule that covers this call, if any; `copy` then holds its address. */
static const struct rule *match(int fd, const struct sockaddr *given, socklen_t size, bool is_detour,
                                union endpoint *copy) {
    const struct rule *rule = rules;
    if (!rule || !given || size < sizeof copy->v4) return NULL;
    bool is_v4 = given->sa_family == AF_INET;
    if (!is_v4 && (given->sa_family != AF_INET6 || size < sizeof copy->v6)) return NULL;
    memset(copy, 0, sizeof *copy);
    memcpy(copy, given, is_v4 ? sizeof copy->v4 : sizeof copy->v6);

    struct in6_addr ip = is_v4 ? from_ipv4(copy->v4.sin_addr) : copy->v6.sin6_addr;
    unsigned port = ntohs(*port_of(copy));
    for (; rule->low; rule++) {
        bool covers_port = is_detour ? rule->low <= port && port <= rule->high : port == 0;
        if (rule->is_detour == is_detour && covers_port && !memcmp(&ip, &rule->address, sizeof ip))
            return get_option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP ? rule : NULL;
    }
    return NULL;
}

/* Starts anywhere, so that processes which start together do not queue for the same ports. */
static int bind_in_range(int fd, union endpoint *endpoint, const struct rule *rule) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    unsigned count = rule->high - rule->low + 1, first = ((unsigned)now.tv_nsec * 2654435761u >> 8) % count;
    for (unsigned step = 0; step < count; step++) {
        *port_of(endpoint) = htons(rule->low + (first + step) % count);
        if (!next_bind(fd, &endpoint->any, sizeof *endpoint)) return 0;
        if (errno != EADDRINUSE) break;
    }
    return -1;
}

int confined_bind(int fd, const struct sockaddr *address, socklen_t size) {
    if (!next_bind) start(); /* called from a constructor that ran before ours */
    union endpoint endpoint;
    const struct rule *rule = match(fd, address, size, false, &endpoint);
    if (!rule || get_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT) > 0) return next_bind(fd, address, size);

    /* Either option would let two sockets take one port. */
    int saved = errno;
    bool reuses_address = get_option(fd, SOL_SOCKET, SO_REUSEADDR) > 0;
    bool reuses_port = get_option(fd, SOL_SOCKET, SO_REUSEPORT) > 0;
    set_option(fd, SO_REUSEADDR, 0);
    set_option(fd, SO_REUSEPORT, 0);
    int result = bind_in_range(fd, &endpoint, rule);
    /* The last resort is a port on which nobody listens, but an ended job's connections linger. Linux allows that
     * only if both jobs have this option. NCCL does not set it, so it stays on. */
    set_option(fd, SO_REUSEADDR, 1);
    if (result && errno == EADDRINUSE) result = bind_in_range(fd, &endpoint, rule);
    if (result) set_option(fd, SO_REUSEADDR, reuses_address);
    set_option(fd, SO_REUSEPORT, reuses_port);

    if (result && errno == EADDRINUSE) {
        dprintf(STDERR_FILENO, "trainwire: no port from %u to %u is free on this host. Widen TRAINWIRE_PORTS, or "
                               "stop the other jobs that use it. (ports-exhausted)\n", rule->low, rule->high);
        saved = EADDRINUSE;
    } else if (result) {
        saved = errno;
    }
    errno = saved;
    return result;
}

/* Sends the agent the address and the port, and gets a port back, all in network order. 0: there is no tunnel. */
static in_port_t ask_for_tunnel(const struct rule *rule, in_port_t port) {
    struct sockaddr_un agent = {.sun_family = AF_UNIX};
    strcpy(agent.sun_path + 1, rule->agent);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(rule->agent);
    char question[sizeof(struct in_addr) + sizeof port];
    memcpy(question, rule->address.s6_addr + IPV4_OFFSET, sizeof(struct in_addr));
    memcpy(question + sizeof(struct in_addr), &port, sizeof port);

    int saved = errno, fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return 0;
    struct timeval timeout = {.tv_sec = AGENT_TIMEOUT_S};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    in_port_t answer;
    bool is_answered = !TEMP_FAILURE_RETRY(next_connect(fd, (struct sockaddr *)&agent, size)) &&
                       TEMP_FAILURE_RETRY(send(fd, question, sizeof question, MSG_NOSIGNAL)) == sizeof question &&
                       TEMP_FAILURE_RETRY(recv(fd, &answer, sizeof answer, MSG_WAITALL)) == sizeof answer;
    close(fd);
    errno = saved;
    return is_answered ? answer : 0;
}

int confined_connect(int fd, const struct sockaddr *address, socklen_t size) {
    if (!next_connect) start();
    union endpoint endpoint;
    const struct rule *rule = match(fd, address, size, true, &endpoint);
    if (!rule) return next_connect(fd, address, size);
    if (rule->agent[0]) {
        *port_of(&endpoint) = ask_for_tunnel(rule, *port_of(&endpoint));
        if (!*port_of(&endpoint)) {
            errno = ECONNREFUSED;
            return -1;
        }
    } else if (endpoint.any.sa_family == AF_INET6) {
        endpoint.v6.sin6_addr = rule->outside;
    } else {
        memcpy(&endpoint.v4.sin_addr, rule->outside.s6_addr + IPV4_OFFSET, sizeof endpoint.v4.sin_addr);
    }
    return next_connect(fd, &endpoint.any, sizeof endpoint);
}

EXPORTED int bind(int fd, const struct sockaddr *address, socklen_t size) { return confined_bind(fd, address, size); }

EXPORTED int connect(int fd, const struct sockaddr *address, socklen_t size) {
    return confined_connect(fd, address, size);
}
