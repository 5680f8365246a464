/* For a process that started without the library: does afterwards what LD_PRELOAD would have done.
 *
 * A loaded object calls bind() and connect() through a table of addresses, which the loader fills. This writes
 * ours there. No code is changed, and each write is one word, so other threads may go on running.
 */
#define _GNU_SOURCE
#include "confine.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__) && defined(__LP64__)
#define IS_TABLE_ENTRY(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__) && defined(__LP64__)
#define IS_TABLE_ENTRY(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#endif

#ifdef IS_TABLE_ENTRY

struct object {
    Elf64_Addr base, sealed_start, sealed_end; /* the loader makes these pages read-only once it has filled them */
    Elf64_Xword dynamic[DT_NUM];
};

struct census {
    size_t count;
    unsigned long long unloads;
};

struct walk {
    size_t position, first, end;
    int error;
};

/* glibc adds the base to these entries as it loads, and musl does not. */
static const void *table(const struct object *object, int tag) {
    Elf64_Addr address = object->dynamic[tag];
    return (const void *)(address < object->base ? object->base + address : address);
}

static int write_entry(const struct object *object, Elf64_Addr entry, socket_call *function) {
    size_t page_size = getpagesize();
    Elf64_Addr page = entry & -page_size;
    bool is_sealed = (object->sealed_start & -page_size) <= page && page < (object->sealed_end & -page_size);
    if (is_sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE)) return errno;
    *(socket_call *_Atomic *)entry = function;
    return is_sealed && mprotect((void *)page, page_size, PROT_READ) ? errno : 0;
}

static int redirect(const struct object *object, int table_tag, int size_tag) {
    const Elf64_Rela *relocations = table(object, table_tag);
    const Elf64_Sym *symbols = table(object, DT_SYMTAB);
    const char *names = table(object, DT_STRTAB);
    int error = 0;
    for (size_t index = 0; !error && index < object->dynamic[size_tag] / sizeof *relocations; index++) {
        const Elf64_Rela *relocation = &relocations[index];
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(relocation->r_info)];
        if (!IS_TABLE_ENTRY(ELF64_R_TYPE(relocation->r_info)) || symbol->st_shndx != SHN_UNDEF) continue;
        Elf64_Addr entry = object->base + relocation->r_offset;
        if (!strcmp(names + symbol->st_name, "bind")) error = write_entry(object, entry, confined_bind);
        if (!strcmp(names + symbol->st_name, "connect")) error = write_entry(object, entry, confined_connect);
    }
    return error;
}

static int attach_object(struct dl_phdr_info *info, size_t size, void *data) {
    struct walk *walk = data;
    size_t position = walk->position++;
    if (position < walk->first || position >= walk->end) return 0;

    struct object object = {.base = info->dlpi_addr};
    for (const Elf64_Phdr *segment = info->dlpi_phdr; segment < info->dlpi_phdr + info->dlpi_phnum; segment++) {
        Elf64_Addr start = object.base + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO) object.sealed_start = start, object.sealed_end = start + segment->p_memsz;
        if (segment->p_type != PT_DYNAMIC) continue;
        for (const Elf64_Dyn *entry = (const Elf64_Dyn *)start; entry->d_tag != DT_NULL; entry++)
            if (0 < entry->d_tag && entry->d_tag < DT_NUM) object.dynamic[entry->d_tag] = entry->d_un.d_val;
    }
    walk->error = redirect(&object, DT_JMPREL, DT_PLTRELSZ);
    if (!walk->error) walk->error = redirect(&object, DT_RELA, DT_RELASZ);
    return walk->error;
}

static int count_object(struct dl_phdr_info *info, size_t size, void *data) {
    struct census *census = data;
    census->count++;
    census->unloads = info->dlpi_subs;
    return 0;
}

/* Covers the objects that were loaded since the last call. Returns 0 or an errno. One thread at a time. */
EXPORTED int trainwire_attach(void) {
    static struct census done;
    struct census now = {0};
    dl_iterate_phdr(count_object, &now);
    /* dlsym() also waits for a dlopen() in another thread, so all that were counted are complete. */
    next_bind = (socket_call *)dlsym(RTLD_DEFAULT, "bind");
    next_connect = (socket_call *)dlsym(RTLD_DEFAULT, "connect");

    struct walk walk = {.first = now.unloads == done.unloads ? done.count : 0, .end = now.count};
    dl_iterate_phdr(attach_object, &walk);
    if (!walk.error) done = now;
    return walk.error;
}

#else

EXPORTED int trainwire_attach(void) { return ENOSYS; }

#endif
