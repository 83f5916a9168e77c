#include "problem/memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <vector>

#include "problem/error.h"

namespace ortgrad {
namespace {

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

bool lists_memory(const std::string& controllers) {
  return ("," + controllers + ",").find(",memory,") != std::string::npos;
}

// Decodes a path of mountinfo, which writes a space or a backslash as three octal digits.
std::string unescape(std::string field) {
  for (size_t at = 0; (at = field.find('\\', at)) != std::string::npos; ++at) {
    const std::string digits = field.substr(at + 1, 3);
    if (digits.size() == 3 && digits.find_first_not_of("01234567") == std::string::npos) {
      field.replace(at, 4, 1, static_cast<char>(std::stoi(digits, nullptr, 8)));
    }
  }
  return field;
}

// Returns the limit that one cgroup sets, in either version. A file that says "max" sets none.
double own_limit(const std::string& folder) {
  double bytes = INFINITY;
  for (const char* name : {"/memory.max", "/memory.limit_in_bytes"}) {
    if (double limit; std::ifstream(folder + name) >> limit) bytes = std::min(bytes, limit);
  }
  // Version 1 also reports the limits of ancestors that a container cannot see.
  std::ifstream statistics(folder + "/memory.stat");
  std::string key;
  for (double value; statistics >> key >> value;) {
    if (key == "hierarchical_memory_limit") bytes = std::min(bytes, value);
  }
  return bytes;
}

// Returns the least limit from the cgroup `path` up to `root`, which is mounted at `folder`.
double least_limit(const std::string& path, const std::string& root, std::string folder) {
  const std::vector<std::string> own = split(path, '/'), shown = split(root, '/');
  const auto [unmatched, inner] = std::mismatch(shown.begin(), shown.end(), own.begin(), own.end());
  if (unmatched != shown.end() || std::count(inner, own.end(), "..")) return INFINITY;
  double bytes = own_limit(folder);
  for (auto name = inner; name != own.end(); ++name) {
    bytes = std::min(bytes, own_limit(folder += "/" + *name));
  }
  return bytes;
}

// Returns the least limit on the cgroup `path`, under every mount of its hierarchy.
double cgroup_limit(const std::string& process, const std::string& path, bool version2) {
  double bytes = INFINITY;
  std::ifstream mounts(process + "/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE SUPER_OPTIONS
    const std::vector<std::string> fields = split(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (version2 ? type == "cgroup2" : type == "cgroup" && lists_memory(fields.back())) {
      bytes = std::min(bytes, least_limit(path, unescape(fields[3]), unescape(fields[4])));
    }
  }
  return bytes;
}

double gibibytes(double bytes) { return std::round(bytes / (1 << 30) * 10) / 10; }

}  // namespace

double memory_limit(const std::string& process) {
  double bytes = static_cast<double>(sysconf(_SC_PAGE_SIZE)) * sysconf(_SC_PHYS_PAGES);
  for (const auto kind : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit; getrlimit(kind, &limit) == 0 && limit.rlim_cur > 0) {
      bytes = std::min(bytes, static_cast<double>(limit.rlim_cur));
    }
  }
  std::ifstream cgroups(process + "/cgroup");
  for (std::string id, controllers, path; std::getline(cgroups, id, ':') &&
                                          std::getline(cgroups, controllers, ':') &&
                                          std::getline(cgroups, path);) {
    if (controllers.empty() || lists_memory(controllers)) {
      bytes = std::min(bytes, cgroup_limit(process, path, controllers.empty()));
    }
  }
  return bytes;
}

void require_memory(const char* what, double bytes) {
  // Every node asks on every run, so the files are read again only before a refusal.
  static const double first_limit = memory_limit("/proc/self");
  if (bytes <= first_limit) return;
  const double has = memory_limit("/proc/self");
  if (bytes <= has) return;
  fail(what, " needs ", gibibytes(bytes), " GiB of memory, and this machine has ", gibibytes(has));
}

}  // namespace ortgrad
