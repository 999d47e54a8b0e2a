"""One offline HTML page about a run, or several. It only reads their folders, so a run may be going."""
